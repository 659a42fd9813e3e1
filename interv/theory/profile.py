"""The diagnostics of every site, on both contrasts."""

from collections.abc import Callable, Sequence

import torch

from interv.engine.engine import Engine
from interv.engine.traces import CONTRASTS
from interv.hooks.sites import Site
from interv.interventions.conditional import Conditional
from interv.interventions.predicted import run_layers
from interv.interventions.static import Static
from interv.tasks.prompts import Prompt
from interv.theory.diagnostics import effective_rank, r_squared, sharedness
from interv.theory.fitting import Fitter, Recipe
from interv.theory.results import SiteDiagnostics


def rounding_noise(engine: Engine, prompts: Sequence[Prompt], sites: list[Site], *, seed: int) -> dict[Site, float]:
    """How far each site's state moves when the embeddings move by about one rounding step. Empty in full precision.

    After such a nudge every later operation rounds differently, as it does between two contexts.
    """
    step = torch.finfo(engine.anatomy.model.dtype).eps
    if step <= torch.finfo(torch.float32).eps:
        return {}
    jitter = torch.rand(engine.anatomy.hidden_size, generator=torch.Generator().manual_seed(seed)) - 0.5
    nudge = Static({Site("resid_pre", 0): 1 + step * jitter}, at="all", operation="rescale")
    before, after = engine.states(prompts, sites), engine.states(prompts, sites, nudge)
    return {site: _rms(after[site] - before[site]) for site in sites}


def _rms(change: torch.Tensor) -> float:
    return float(change.double().square().sum(dim=1).mean().sqrt())


def site_profile(
    fitter: Fitter,
    sites: list[Site],
    predictor: str,
    recovery: Callable[[Recipe], float | None],
    noise: dict[Site, float],
) -> list[SiteDiagnostics]:
    """Held-out figures use the queries that follow the fitter's own in its traces."""
    traces, held_out = fitter.traces, slice(fitter.predictor.stop, None)
    rows = []
    for contrast in CONTRASTS:
        for site in sites:
            change, space = traces.change(site, contrast), fitter.subspace(site, contrast)
            edit = fitter.build(Recipe((site,), contrast, predictor))
            assert isinstance(edit, Conditional)
            actual = space.coefficients(change[held_out], space.rank)
            predicted = run_layers(edit.predictor, traces.zero_shot[edit.reads][held_out])
            norm = _rms(change[fitter.estimation])
            rows.append(
                SiteDiagnostics(
                    site=site,
                    contrast=contrast,
                    norm=norm,
                    rank=space.rank,
                    effective_rank=effective_rank(space.variances),
                    reconstruction=space.reconstruction(change[held_out]),
                    sharedness=sharedness(change[fitter.estimation]),
                    predictor_r2=r_squared(actual, predicted, actual.mean(dim=0)),
                    static_recovery=recovery(Recipe((site,), contrast)),
                    conditional_recovery=recovery(Recipe((site,), contrast, predictor)),
                    noise_floor=noise[site] / norm if noise and norm else None,
                )
            )
    return rows
