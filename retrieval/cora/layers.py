"""Choosing a few layers that differ from one another: equations 2 and 3."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.cluster.vq import ClusterError, kmeans2

from interv.errors import IntervError
from retrieval.cora.settings import RANGES, Settings
from retrieval.encoder import Encoder
from retrieval.memo import Memo
from retrieval.pool import Pool

_RESTARTS = 50
_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Choice:
    layers: list[int]
    similarity: list[list[float]] | None = None  # the CKA of each pair of layers, if that chose them


def cka(states: Float[np.ndarray, "text layer width"]) -> Float[np.ndarray, "layer layer"] | None:
    """Linear centred kernel alignment. None if a layer is the same for all the texts."""
    if not np.ptp(states, axis=0).any(axis=1).all():
        return None
    centred = (states - states.mean(axis=0)).transpose(1, 0, 2)
    products = np.zeros((len(centred), len(centred)))
    for start in range(0, len(states), _ROWS_AT_ONCE):
        kernels = np.stack([(layer[start : start + _ROWS_AT_ONCE] @ layer.T).ravel() for layer in centred], dtype=float)
        products += kernels @ kernels.T
    return products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))


def representatives(similarity: Float[np.ndarray, "layer layer"], count: int) -> list[int] | None:
    """Of each k-means cluster of the rows, the layer that is most like the others. None if the rows are too alike."""
    if len(np.unique(similarity.round(4), axis=0)) < count:
        return None
    random, tries = np.random.default_rng(0), []
    for _ in range(_RESTARTS):
        with suppress(ClusterError):
            centres, labels = kmeans2(similarity, count, minit="++", missing="raise", rng=random)
            tries.append((np.square(similarity - centres[labels]).sum(), labels.tolist()))
    clusters = (np.flatnonzero(np.equal(min(tries)[1], label)) for label in range(count))
    # The two layers of a pair tie, and the lower is cheaper to reach.
    return sorted(int(each[similarity[np.ix_(each, each)].mean(axis=1).round(9).argmax()]) for each in clusters)


def _spread(layers: Sequence[int], count: int) -> list[int]:
    return [int(part[len(part) // 2]) for part in np.array_split(layers, min(count, len(layers)))]


def choose_layers(encoder: Encoder, pool: Pool, settings: Settings, memo: Memo | None = None) -> Choice:
    """The calibration inputs' states at the chosen layers are left in `memo`, so that they are not computed again."""
    rule, count, every = settings.layers, settings.layer_count, range(encoder.depth)
    if isinstance(rule, list):
        if rule[-1] not in every:
            raise IntervError(f"There is no layer {rule[-1]}: this encoder has layers 0 to {every[-1]}.")
        return Choice(rule)
    if rule == "final":
        return Choice([every[-1]])
    if rule in RANGES:
        third = RANGES.index(rule)
        return Choice(_spread(every[third * len(every) // 3 : -(-(third + 1) * len(every) // 3)], count))
    sample = pool.take(pool.distinct("input")[0][: settings.calibration])
    states = encoder.texts([example.input for example in sample.examples], every)
    similarity = cka(states)
    layers = (similarity is not None and representatives(similarity, min(count, len(every)))) or _spread(every, count)
    if memo:
        memo.put(sample.keys["input"].tolist(), states[:, layers])
    return Choice(layers, None if similarity is None else similarity.tolist())
