"""From traces to edits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from interv.engine.traces import Traces
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.interventions.conditional import Conditional
from interv.interventions.predicted import Layer
from interv.interventions.routing import Routing
from interv.interventions.static import Static
from interv.theory.diagnostics import Subspace
from interv.theory.predictors import Ridge, fit_mlp
from interv.theory.routing import Projections, fit_factors, own_coefficients

States = dict[Site, Tensor]


@dataclass(frozen=True)
class Recipe:
    """The choices that make one edit."""

    sites: tuple[Site, ...]
    contrast: str
    predictor: str | None = None  # None for a static edit
    scale: float = 1
    at: str = "last"
    fit: str = "separate"  # or "sequential": each site takes what the earlier ones leave unexplained
    rank: int | None = None  # in total; None for the single site's own
    follow_up: bool = False  # whether the episode's vector for generated tokens goes with it


def read_site(first: Site) -> Site:
    """The fullest zero-shot state that is computed before an edit at `first` takes effect."""
    if first.has_keys and first.layer == 0:
        return Site("resid_pre", 0)
    return first if first.kind == "resid" or first.layer == 0 else Site("resid", first.layer - 1)


class Fitter:
    """Fits on the traces' first `estimation` queries (means and bases) and the `predictor` queries after them.

    `edited_states` runs those queries zero-shot under an edit, and `projections` gives a layer's queries and keys.
    """

    def __init__(
        self,
        traces: Traces,
        *,
        estimation: int,
        predictor: int,
        seed: int,
        edited_states: Callable[[Intervention, list[Site]], States] | None = None,
        projections: Mapping[int, Projections] | None = None,
        follow_up: Static | None = None,
    ) -> None:
        self.traces, self.seed, self.edited_states, self.follow_up = traces, seed, edited_states, follow_up
        self.estimation, self.predictor = slice(estimation), slice(estimation, estimation + predictor)
        self.subspace = cache(lambda site, contrast: Subspace.fit(traces.change(site, contrast)[self.estimation]))
        self._ridge = cache(lambda site: Ridge(traces.zero_shot[site][self.predictor]))
        self.projections = projections or {}
        self._unscaled = cache(self._fit)

    def build(self, recipe: Recipe) -> Intervention:
        edit = self._scaled(recipe)
        if recipe.follow_up:
            assert self.follow_up is not None
            edit.follow_up = Static(self.follow_up.vectors, at="generated")
        return edit

    def _scaled(self, recipe: Recipe) -> Intervention:
        edit, scale = self._unscaled(replace(recipe, scale=1, at="last", follow_up=False)), recipe.scale
        if isinstance(edit, Static):
            return Static({site: scale * vector for site, vector in edit.vectors.items()}, at=recipe.at)
        if isinstance(edit, Routing):
            factors = {site: own._replace(heads=scale * own.heads) for site, own in edit.factors.items()}
            return Routing(factors, edit.predictor, reads=edit.reads, at=recipe.at, skip=edit.skip)
        assert isinstance(edit, Conditional)
        means, bases = ({site: scale * value for site, value in part.items()} for part in (edit.means, edit.bases))
        return Conditional(means, bases, edit.predictor, reads=edit.reads, at=recipe.at)

    def norm(self, edit: Intervention) -> float:
        """The injected norm: root-sum-square over sites, root-mean-square over the estimation queries."""
        values = edit.values(self.traces.zero_shot[edit.reads][self.estimation] if edit.reads else None)
        return float(sum(value.double().square().sum(dim=-1).mean() for value in values.values()) ** 0.5)

    def matched(self, recipe: Recipe, norm: float) -> Recipe:
        """The recipe at the scale that injects `norm`."""
        own = self.norm(self.build(replace(recipe, scale=1)))
        return replace(recipe, scale=norm / own if own else 0)

    def _fit(self, recipe: Recipe) -> Intervention:
        if recipe.sites[0].has_keys:
            return self._routing(recipe)
        ranks = self._ranks(recipe)
        changes: States = {}
        for site in recipe.sites:
            if recipe.fit == "separate":
                changes[site] = self.traces.change(site, recipe.contrast)
            else:
                changes[site] = self._unexplained(site, recipe, self._edit(changes, ranks, recipe) if changes else None)
        return self._edit(changes, ranks, recipe)

    def _routing(self, recipe: Recipe) -> Routing:
        assert recipe.rank is not None and recipe.predictor is not None
        factors, targets = {}, []
        for site, share in zip(recipe.sites, torch.arange(recipe.rank).tensor_split(len(recipe.sites)), strict=True):
            layer = self.projections[site.layer]
            change = self.traces.change(site, recipe.contrast)[..., -layer.keys.shape[1] :]
            fitted = fit_factors(layer, change, self.estimation, len(share), seed=self.seed)
            factors[site] = layer.in_full(fitted)
            targets.append(own_coefficients(layer, fitted, change, self.predictor))
        reads, skip = read_site(recipe.sites[0]), int((self.traces.keys["zero_shot"] == "start").sum(axis=1).min())
        predictor = self.fit_predictor(reads, torch.cat(targets, dim=1), recipe.predictor)
        return Routing(factors, predictor, reads=reads, skip=skip)

    def _ranks(self, recipe: Recipe) -> dict[Site, int]:
        """Share the total rank out to the directions of greatest variance, whichever site they are at."""
        spaces = [self.subspace(site, recipe.contrast) for site in recipe.sites]
        if recipe.rank is None:
            return {site: space.rank for site, space in zip(recipe.sites, spaces, strict=True)}
        pooled = [(float(v), i) for i, space in enumerate(spaces) for v in space.variances[: len(space.directions)]]
        owners = [index for _, index in sorted(pooled, reverse=True)[: recipe.rank]]
        return {site: owners.count(index) for index, site in enumerate(recipe.sites)}

    def _unexplained(self, site: Site, recipe: Recipe, earlier: Intervention | None) -> Tensor:
        """The change to the residual stream just after `site` that the earlier edits do not bring about."""
        output, mlp = Site("resid", site.layer), Site("mlp", site.layer)

        def stream(states: States) -> Tensor:
            return (states[output] - states[mlp] if site.kind == "attn" else states[output])[: self.predictor.stop]

        wanted = stream({each: self.traces.change(each, recipe.contrast) for each in (output, mlp)})
        if earlier is None:
            return wanted
        assert self.edited_states is not None
        return wanted - (stream(self.edited_states(earlier, [output, mlp])) - stream(self.traces.zero_shot))

    def _edit(self, changes: States, ranks: dict[Site, int], recipe: Recipe) -> Intervention:
        if recipe.predictor is None:
            return Static(
                {site: change[self.estimation].double().mean(dim=0).float() for site, change in changes.items()}
            )
        spaces = {
            site: self.subspace(site, recipe.contrast)
            if recipe.fit == "separate"
            else Subspace.fit(change[self.estimation])
            for site, change in changes.items()
        }
        reads = read_site(recipe.sites[0])
        targets = [space.coefficients(changes[site][self.predictor], ranks[site]) for site, space in spaces.items()]
        return Conditional(
            {site: space.mean for site, space in spaces.items()},
            {site: space.directions[: ranks[site]] for site, space in spaces.items()},
            self.fit_predictor(reads, torch.cat(targets, dim=1), recipe.predictor),
            reads=reads,
        )

    def fit_predictor(self, reads: Site, targets: Tensor, kind: str) -> list[Layer]:
        if kind == "ridge":
            return self._ridge(reads).fit(targets)
        return fit_mlp(self.traces.zero_shot[reads][self.predictor], targets, seed=self.seed)
