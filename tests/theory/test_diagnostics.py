"""Each diagnostic and predictor, on tensors with a planted answer."""

import math

import pytest
import torch

from interv.interventions.predicted import run_layers
from interv.theory.diagnostics import Subspace, dispersion, effective_rank, r_squared, sharedness
from interv.theory.predictors import Ridge, fit_mlp


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def planted(deviations, queries=60, width=50):
    """A mean of norm 3, and exactly these deviations along the first axes."""
    noise = normal(queries, len(deviations))
    change = torch.zeros(queries, width)
    change[:, : len(deviations)] = (
        torch.linalg.qr(noise - noise.mean(dim=0)).Q * queries**0.5 * torch.tensor(deviations)
    )
    change[:, -1] = 3
    return change


def test_sharedness_is_the_means_share_of_the_energy():
    assert sharedness(planted([4.0])) == pytest.approx(9 / 25)
    assert sharedness(torch.zeros(5, 3)) is None


@pytest.mark.parametrize(
    ("deviations", "rank", "effective"), [([1.0] * 4, 4, 4), ([4.0, 1.0], 1, 289 / 257), ([1.0] * 45, 32, 45)]
)
def test_rank_and_effective_rank(deviations, rank, effective):
    space = Subspace.fit(planted(deviations))
    assert space.rank == rank
    assert effective_rank(space.variances) == pytest.approx(effective, rel=1e-4)


def test_a_random_basis_holds_its_share_of_the_width():
    change = planted([3.0, 3.0, 3.0, 3.0, 3.0])
    space = Subspace.fit(change)
    assert space.reconstruction(change) == pytest.approx(1)
    found = torch.tensor([space.randomised(seed).reconstruction(change) for seed in range(50)])
    assert float(found.mean()) == pytest.approx(5 / 50, abs=0.015)


def test_a_constant_change_has_no_rank():
    space = Subspace.fit(normal(8).expand(20, 8))
    assert (space.rank, effective_rank(space.variances)) == (0, None)


def test_directions_have_a_sign_and_ignore_the_order_of_queries():
    change = planted([3.0, 2.0, 1.0])
    for rows in (change, change.flip(0), -change):
        torch.testing.assert_close(Subspace.fit(rows).directions, torch.eye(50)[:3], atol=1e-4, rtol=0)


def test_reconstruction_counts_only_what_lies_in_the_basis():
    assert Subspace.fit(planted([1.0])).reconstruction(planted([1.0, 2.0])) == pytest.approx(1 / 5, abs=1e-5)


@pytest.mark.parametrize(
    ("recoveries", "kappa"), [([1, 0, -1, 0], 0), ([0.2] * 4, 1), ([1, 1, 0, 0], math.log(2, 4)), ([0, -1], None)]
)
def test_dispersion(recoveries, kappa):
    assert dispersion(torch.tensor(recoveries)) == pytest.approx(kappa)


def test_r_squared_is_not_clipped():
    assert r_squared(torch.ones(3), -torch.ones(3), torch.zeros(3)) == -3


FITS = {"ridge": lambda states, y: Ridge(states).fit(y), "mlp": lambda states, y: fit_mlp(states, y, seed=0)}


def held_out_r2(kind, states, targets):
    layers = FITS[kind](states[:200], targets[:200])
    return r_squared(targets[200:], run_layers(layers, states[200:]), targets[200:].mean(dim=0))


@pytest.mark.parametrize("kind", FITS)
def test_predictors_find_a_planted_map_among_features_of_any_scale(kind):
    latent = normal(300, 6)
    states = torch.cat([latent * torch.logspace(-1, 2, 6) + 5, torch.ones(300, 1)], dim=1)
    assert held_out_r2(kind, states, 40 * latent @ normal(6, 3, seed=1) + 7) > 0.98


@pytest.mark.parametrize("kind", FITS)
def test_predictors_do_not_learn_noise(kind):
    assert -0.2 < held_out_r2(kind, normal(300, 250), normal(300, 3, seed=1)) < 0.05


def test_only_the_mlp_learns_a_curve():
    states = normal(300, 2)
    assert held_out_r2("ridge", states, states.abs()) < 0.2 < 0.9 < held_out_r2("mlp", states, states.abs())
