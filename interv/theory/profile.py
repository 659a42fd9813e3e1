"""The diagnostics of every site, on both contrasts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from interv.engine.engine import Engine
from interv.engine.traces import CONTRASTS, Traces
from interv.errors import IntervError
from interv.hooks.sites import Site
from interv.interventions.conditional import Conditional
from interv.interventions.predicted import run_layers
from interv.interventions.static import Static
from interv.tasks.prompts import Prompt
from interv.tasks.splits import SMALLEST
from interv.theory.diagnostics import effective_rank, r_squared, sharedness
from interv.theory.fitting import Fitter, Recipe, read_site
from interv.theory.results import Evidence, SiteDiagnostics
from interv.theory.settings import PROTOCOLS, Settings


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


def _predictor_r2(fitter: Fitter, recipe: Recipe, held_out: slice) -> float | None:
    traces, (site,) = fitter.traces, recipe.sites
    if read_site(site) not in traces.zero_shot:
        return None
    edit, space = fitter.build(recipe), fitter.subspace(site, recipe.contrast)
    assert isinstance(edit, Conditional)
    actual = space.coefficients(traces.change(site, recipe.contrast)[held_out], space.rank)
    return r_squared(actual, run_layers(edit.predictor, traces.zero_shot[edit.reads][held_out]), actual.mean(dim=0))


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
    for contrast in CONTRASTS if traces.counterfactual else CONTRASTS[:1]:
        for site in sites:
            change, space = traces.change(site, contrast), fitter.subspace(site, contrast)
            norm = _rms(change[fitter.estimation])
            rows.append(
                SiteDiagnostics(
                    site=site,
                    contrast=contrast,
                    norm=norm,
                    rank=space.rank,
                    effective_rank=effective_rank(space.variances),
                    reconstruction=space.reconstruction(change[held_out]),
                    random_reconstruction=space.randomised(fitter.seed).reconstruction(change[held_out]),
                    sharedness=sharedness(change[fitter.estimation]),
                    predictor_r2=_predictor_r2(fitter, Recipe((site,), contrast, predictor), held_out),
                    static_recovery=recovery(Recipe((site,), contrast)),
                    conditional_recovery=recovery(Recipe((site,), contrast, predictor)),
                    noise_floor=noise[site] / norm if noise and norm else None,
                )
            )
    return rows


def site_diagnostics(traces: Traces, *, seed: int | None = None, protocol: str | None = None) -> list[SiteDiagnostics]:
    """A row for each traced site and contrast. It needs no model, so the rows have no recoveries or noise floor.

    Traces from a diagnosis keep their splits, seed and protocol. Other queries are cut into thirds: estimation,
    predictor and held out.
    """
    given: dict[str, Any] = {"seed": seed, "protocol": protocol}
    settings = Settings(**traces.settings | {name: value for name, value in given.items() if value is not None})
    if (third := len(next(iter(traces.explicit.values()))) // 3) < SMALLEST:
        raise IntervError(f"Diagnostics need at least {3 * SMALLEST} queries. Trace more.")
    estimation, predictor = (traces.splits.get(name, third) for name in ("estimation", "predictor"))
    fitter = Fitter(traces, estimation=estimation, predictor=predictor, seed=settings.seed)
    # Every prompt ends with the same token, so the first block's input holds no change.
    sites = [site for site in traces.explicit if not site.has_keys and site != Site("resid_pre", 0)]
    return site_profile(fitter, sites, PROTOCOLS[settings.protocol].predictors[0], lambda _: None, {})


def evidence(rows: list[SiteDiagnostics], static: Recipe, conditional: Recipe, **whole: float | None) -> Evidence:
    """The rows of the two local edits' sites, joined with the diagnostics of the `whole` episode."""
    found = {(row.site, row.contrast): row for row in rows}
    (here,), (there,) = static.sites, conditional.sites
    basis = found[there, conditional.contrast]
    return Evidence(
        effective_rank=basis.effective_rank,
        reconstruction=basis.reconstruction,
        random_reconstruction=basis.random_reconstruction,
        predictor_r2=basis.predictor_r2,
        mapping_predictor_r2=found[there, "mapping"].predictor_r2,
        sharedness=found[here, static.contrast].sharedness,
        mapping_sharedness=found[here, "mapping"].sharedness,
        **whole,
    )
