"""Choosing each family's sites, contrast, scale, timing and predictor on half of the validation queries.

Every candidate is marked on its whole answers. The search narrows by stages: all sites at scale 1, then scales at the
few best, then timing and predictor for the best of those. A wide stage is first run on the screening queries, half
of that half, and only its leaders go on to the rest. The follow-up joins after the first stage, whose figures describe
each site alone, and the last stage drops it unless it gets more answers right.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool
from torch import Tensor

from interv.engine.engine import Graded
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.theory.fitting import Fitter, Recipe
from interv.theory.settings import Protocol

ADDITIVE = ("local_static", "local_conditional", "multi_static", "multi_conditional")
ROUTING = "routing"
FAMILIES = (*ADDITIVE, ROUTING)
SITE_COUNTS = (2, 3, 5)
_SHORTLIST = 3
_FINALISTS = 6
_LEAST_SCREENING = 20

Grader = Callable[[list[Intervention]], Graded]


def screening_size(queries: int) -> int:
    return min(queries, max(_LEAST_SCREENING, queries // 2))


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    correct: Bool[Tensor, " query"]
    logprob: float

    @property
    def merit(self) -> tuple[int, bool, float]:
        """Whole answers decide. Ties go to an edit that acts once, then to the gold answer's log-probability."""
        return int(self.correct.sum()), self.recipe.at == "last" and not self.recipe.follow_up, self.logprob


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: trial.merit, reverse=True)


def _likeliest(trials: Iterable[Trial]) -> list[Trial]:
    """An edit that is too weak to get answers right still shows in the log-probability."""
    return sorted(trials, key=lambda trial: trial.logprob, reverse=True)


class Search:
    """`graders` mark edits on the screening queries and, if there are more, on the rest of those searched."""

    def __init__(self, fitter: Fitter, sites: Sequence[Site], protocol: Protocol, graders: Sequence[Grader]) -> None:
        self.fitter, self.sites, self.protocol, self.graders = fitter, sites, protocol, graders
        self.marks: list[dict[Recipe, tuple[Tensor, Tensor]]] = [{} for _ in graders]
        self.follow_up = fitter.follow_up is not None

    def run(self, recipes: Iterable[Recipe], *, screening: bool = False) -> list[Trial]:
        recipes, parts = list(dict.fromkeys(recipes)), self.marks[:1] if screening else self.marks
        for grade, marks in zip(self.graders, parts, strict=False):
            if new := [recipe for recipe in recipes if recipe not in marks]:
                graded = grade([self.fitter.build(recipe) for recipe in new])
                logprobs = graded.logprob.nan_to_num(nan=-torch.inf)  # a large edit can overflow
                marks.update(zip(new, zip(graded.correct, logprobs, strict=True), strict=True))

        def trial(recipe: Recipe) -> Trial:
            correct, logprobs = map(torch.cat, zip(*(marks[recipe] for marks in parts), strict=True))
            return Trial(recipe, correct, float(logprobs.mean()))

        return list(map(trial, recipes))

    def race(self, recipes: Iterable[Recipe]) -> list[Trial]:
        """The leaders on the screening queries, marked on all and ranked."""
        screened = self.run(recipes, screening=True)
        leaders = *ranked(screened)[:_FINALISTS], *_likeliest(screened)[:_SHORTLIST]
        return ranked(self.run(trial.recipe for trial in leaders))

    def local(self, *, conditional: bool) -> Trial:
        predictor = self.protocol.predictors[0] if conditional else None
        sites = self.race(Recipe((s,), contrast, predictor) for contrast in self.protocol.contrasts for s in self.sites)
        return self._refined(sites)

    def routing(self, layers: Sequence[Site], rank: int) -> Trial:
        """The best bias of this total rank, at one layer or at a few of the strongest."""
        recipes = []
        for contrast in self.protocol.contrasts:
            alone = [Recipe((site,), contrast, self.protocol.predictors[0], rank=rank) for site in layers]
            spreads = self._spreads(alone, [count for count in SITE_COUNTS if count <= rank])
            recipes += [*alone, *(replace(alone[0], sites=sites) for sites in spreads)]
        return self._refined(self.race(recipes))

    def _spreads(self, alone: Iterable[Recipe], counts: Sequence[int]) -> list[tuple[Site, ...]]:
        """For each count, so many of the sites that do best alone."""
        strongest = [trial.recipe.sites[0] for trial in ranked(self.run(alone, screening=True))]
        return [tuple(sorted(strongest[:count], key=lambda site: site.order)) for count in counts]

    def _refined(self, sites: list[Trial]) -> Trial:
        shortlist = *sites[:_SHORTLIST], *_likeliest(sites)[:_SHORTLIST]
        scales = self.protocol.scales
        scaled = self.race(replace(t.recipe, scale=s, follow_up=self.follow_up) for t in shortlist for s in scales)
        leaders = ranked(self.run(trial.recipe for trial in (*sites, *scaled)))[:_SHORTLIST]
        return ranked(self.run(variant for trial in leaders for variant in self._variants(trial)))[0]

    def probes(self) -> list[Trial]:
        """A static edit at each attention and MLP output alone, at the scale that does best on screening."""
        contrast, scales = self.protocol.contrasts[0], self.protocol.probe_scales
        grid = [[Recipe((s,), contrast, scale=scale) for scale in scales] for s in self.sites if s.kind != "resid"]
        self.run((recipe for row in grid for recipe in row), screening=True)  # all in one batch
        return self.run([ranked(self.run(row, screening=True))[0].recipe for row in grid])

    def multi(self, local: Trial) -> Trial:
        """The best spread, over the strongest attention and MLP outputs, of the rank and norm that `local` has."""
        edit = self.fitter.build(local.recipe)
        norm, rank = self.fitter.norm(edit), getattr(edit, "rank", None)
        predictor = self.protocol.predictors[0] if local.recipe.predictor else None
        recipes = []
        for contrast in self.protocol.contrasts:
            alone = (Recipe((site,), contrast, predictor) for site in self.sites if site.kind != "resid")
            for sites in self._spreads(alone, SITE_COUNTS):
                spread = Recipe(sites, contrast, predictor, rank=rank, follow_up=self.follow_up)
                recipes += [replace(spread, fit=fit) for fit in self.protocol.multi_site_fits]
        leaders = self.race(self.fitter.matched(recipe, norm) for recipe in recipes)[:2]
        variants = (variant for trial in leaders for variant in self._variants(trial))
        return ranked(self.run(self.fitter.matched(variant, norm) for variant in variants))[0]

    def _variants(self, trial: Trial) -> list[Recipe]:
        predictors = self.protocol.predictors if trial.recipe.predictor else (None,)
        # A routing edit's factors are fitted to the last prompt token's query, and mean nothing for other tokens'.
        alone = ("last",) if trial.recipe.sites[0].has_keys else self.protocol.timings
        timings = [(at, False) for at in alone] + [("last", True)] * self.follow_up
        return [replace(trial.recipe, at=at, follow_up=then, predictor=p) for at, then in timings for p in predictors]
