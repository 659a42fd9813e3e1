"""The spaces that an index can search in, as plain functions of a pool's moments."""

import numpy as np
from jaxtyping import Float
from scipy import linalg

from retrieval.cora.moments import Moments

Basis = Float[np.ndarray, "x rank"]
Gram = Float[np.ndarray, "x x"]

INPUT_SHARE = 0.25  # the inputs' own energy in the default space, where outputs that are predicted exactly have 1
_STRENGTHS = np.logspace(-2, 2, 17)  # of the default's ridge, for each example
_ROUNDING = 1e-11  # of the largest eigenvalue


def spectrum(gram: Gram) -> tuple[np.ndarray, Basis]:
    """The eigenvalues that are more than rounding, the largest first, and their vectors."""
    if not (top := gram.diagonal().max(initial=0)):
        return np.zeros(0), np.zeros((len(gram), 0))
    factor, pivots, rank, _ = linalg.lapack.dpstrf(gram, tol=_ROUNDING * top)
    if 3 * rank < len(gram):  # few outputs or few examples, and a far smaller problem
        _, roots, rows = np.linalg.svd(np.triu(factor[:rank])[:, pivots.argsort()], full_matrices=False)
        values, vectors = roots**2, rows.T
    else:
        del factor
        values, vectors = (part[..., ::-1] for part in linalg.eigh(gram, check_finite=False))
    count = (values > _ROUNDING * values[0]).sum()
    return values[:count], np.ascontiguousarray(vectors[:, :count])


def fitted_gram(moments: Moments, ridge: float, visual: int) -> Gram:
    """ĤᵀĤ of equations 5, 6 and 12, whose last `visual` features join unfitted.

    The paper's column of ones adds nothing, as everything is centred.
    """
    values, vectors = spectrum(moments.cc)
    explained = vectors.T @ moments.cx / np.sqrt(values)[:, None]  # x in an orthonormal basis of c's columns
    text = len(moments.xx) - visual
    explained[:, :text] *= (values / (values + ridge))[:, None]
    gram = explained.T @ explained
    gram[text:, text:] = moments.xx[text:, text:]
    return gram


def completed(basis: Basis, varying: np.ndarray, rank: int) -> Basis:
    """With seeded random directions added up to `rank`. Their span depends on the basis's span alone.

    The inputs' principal directions would outweigh the fitted ones, and undo the conditioning.
    """
    missing = max(0, min(rank, varying.sum()) - basis.shape[1])
    noise = np.random.default_rng(0).standard_normal((missing, len(basis))).T * varying[:, None]
    return np.hstack([basis, np.linalg.qr(noise - basis @ (basis.T @ noise))[0]])


def leading(gram: Gram, moments: Moments, rank: int) -> Basis:
    """The top right singular vectors of equation 7."""
    return completed(spectrum(gram)[1][:, :rank], moments.scale > 0, rank)


def predicted(moments: Moments, rank: int, outputs: int) -> tuple[Basis, float]:
    """The default space, and its ridge for each example.

    An input is placed at the first `outputs` conditioning features that a ridge regression predicts for it, beside a
    faint copy of itself, which orders the examples whose predictions agree. The space has the principal axes of that.
    """
    energies, axes = spectrum(moments.xx)
    if not len(energies):
        return axes, 0
    covariance, total = np.zeros((len(energies),) * 2, order="F"), moments.cc.diagonal()[:outputs].sum()
    for rows in np.array_split(moments.cx[:outputs], min(outputs, 8)):  # in parts and in place, to save memory
        covariance = linalg.blas.dsyrk(1, (rows @ axes).T, 1, covariance, lower=True, overwrite_c=True)
    strength = _cross_validated(energies, covariance.diagonal(), total, moments.count)
    scale = np.sqrt(energies) / (energies + strength * moments.count) / np.sqrt(total or 1)
    covariance *= scale  # of the predictions, in coordinates that whiten the inputs
    covariance *= scale[:, None]
    covariance[np.diag_indices(len(energies))] += INPUT_SHARE * energies / energies.sum()
    top = max(0, len(energies) - rank), len(energies) - 1
    values, vectors = linalg.eigh(covariance, subset_by_index=top, overwrite_a=True, check_finite=False)
    return axes @ (vectors * np.sqrt(values.clip(min=0)) / np.sqrt(energies)[:, None])[:, ::-1], strength


def _cross_validated(energies: np.ndarray, cross: np.ndarray, total: float, count: int) -> float:
    """By generalised cross-validation (Golub et al., 1979): leave-one-out, with all examples given equal leverage."""
    ridges = _STRENGTHS[:, None] * count
    error = total - (cross * (energies + 2 * ridges) / (energies + ridges) ** 2).sum(axis=1)
    freedom = count - 1 - (energies / (energies + ridges)).sum(axis=1)
    return float(_STRENGTHS[np.argmin(error / freedom**2)])


def retained_energy(gram: Gram, basis: Basis) -> float | None:
    """The share of the fitted matrix that lies in a basis's span. None if nothing was fitted."""
    if not (total := gram.trace()):
        return None
    axes = np.linalg.qr(basis)[0]
    return float(((gram @ axes) * axes).sum() / total)
