"""Choosing each family's sites, contrast, scale, timing and predictor on the validation queries.

Every candidate is marked on its whole answers. The search narrows by stages: all sites at scale 1, then scales at the
few best, then timing and predictor for the best of those.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxtyping import Bool
from torch import Tensor

from interv.engine.engine import Graded
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.theory.fitting import Fitter, Recipe
from interv.theory.settings import Protocol

FAMILIES = ("local_static", "local_conditional", "multi_static", "multi_conditional")
SITE_COUNTS = (2, 3, 5)
_SHORTLIST = 3


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    correct: Bool[Tensor, " query"]
    logprob: float

    @property
    def merit(self) -> tuple[int, bool, float]:
        """Whole answers decide. Ties go to an edit that acts once, then to the gold answer's log-probability."""
        return int(self.correct.sum()), self.recipe.at == "last", self.logprob


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: trial.merit, reverse=True)


class Search:
    def __init__(
        self, fitter: Fitter, sites: Sequence[Site], protocol: Protocol, grade: Callable[[list[Intervention]], Graded]
    ) -> None:
        self.fitter, self.sites, self.protocol, self.grade = fitter, sites, protocol, grade
        self.trials: dict[Recipe, Trial] = {}

    def run(self, recipes: Iterable[Recipe]) -> list[Trial]:
        recipes = list(dict.fromkeys(recipes))
        if new := [recipe for recipe in recipes if recipe not in self.trials]:
            graded = self.grade([self.fitter.build(recipe) for recipe in new])
            logprobs = graded.logprob.nan_to_num(nan=-float("inf")).mean(dim=1).tolist()  # a large edit can overflow
            self.trials.update(zip(new, map(Trial, new, graded.correct, logprobs), strict=True))
        return [self.trials[recipe] for recipe in recipes]

    def local(self, *, conditional: bool) -> Trial:
        predictor = self.protocol.predictors[0] if conditional else None
        screened = self.run(
            Recipe((s,), contrast, predictor) for contrast in self.protocol.contrasts for s in self.sites
        )
        # A site that is too weak at scale 1 to get answers right still shows in the log-probability.
        likeliest = sorted(screened, key=lambda trial: trial.logprob, reverse=True)
        shortlist = [*ranked(screened)[:_SHORTLIST], *likeliest[:_SHORTLIST]]
        scaled = self.run(replace(trial.recipe, scale=scale) for trial in shortlist for scale in self.protocol.scales)
        return ranked(self.run(variant for trial in ranked(scaled)[:_SHORTLIST] for variant in self._variants(trial)))[
            0
        ]

    def probes(self, local: Trial) -> list[Trial]:
        """The static edit at each attention and MLP output alone, with the contrast and norm of `local`."""
        norm = self.fitter.norm(self.fitter.build(local.recipe))
        branches = [site for site in self.sites if site.kind != "resid"]
        return self.run(self.fitter.matched(Recipe((site,), local.recipe.contrast), norm) for site in branches)

    def multi(self, local: Trial) -> Trial:
        """The best spread, over the strongest attention and MLP outputs, of the rank and norm that `local` has."""
        edit = self.fitter.build(local.recipe)
        norm, rank = self.fitter.norm(edit), getattr(edit, "rank", None)
        predictor = self.protocol.predictors[0] if local.recipe.predictor else None
        recipes = []
        for contrast in self.protocol.contrasts:
            alone = self.run(Recipe((site,), contrast, predictor) for site in self.sites if site.kind != "resid")
            strongest = [trial.recipe.sites[0] for trial in ranked(alone)]
            for count in SITE_COUNTS:
                sites = tuple(sorted(strongest[:count], key=lambda site: site.order))
                recipes += [
                    Recipe(sites, contrast, predictor, fit=fit, rank=rank) for fit in self.protocol.multi_site_fits
                ]
        leaders = ranked(self.run(self.fitter.matched(recipe, norm) for recipe in recipes))[:2]
        variants = (variant for trial in leaders for variant in self._variants(trial))
        return ranked(self.run(self.fitter.matched(variant, norm) for variant in variants))[0]

    def _variants(self, trial: Trial) -> list[Recipe]:
        predictors = self.protocol.predictors if trial.recipe.predictor else (None,)
        return [replace(trial.recipe, at=at, predictor=each) for at in self.protocol.timings for each in predictors]
