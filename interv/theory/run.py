"""The model's part in one episode: its traces, the search over them, and the passes that diagnostics need."""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from interv.engine.backend import Edits
from interv.engine.engine import Engine
from interv.engine.features import ImageStore
from interv.engine.trace import trace_contexts
from interv.engine.traces import Traces
from interv.errors import IntervError
from interv.hooks.anatomy import sites as all_sites
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.interventions.conditional import Conditional
from interv.interventions.static import Static
from interv.progress import Stages
from interv.tasks.metrics import METRICS
from interv.tasks.prompts import Prompt
from interv.tasks.splits import NAMES, halves
from interv.theory import statistics
from interv.theory.controls import controls
from interv.theory.diagnostics import r_squared
from interv.theory.episode import Episode
from interv.theory.fitting import Fitter, Recipe, read_site
from interv.theory.follow_up import best_follow_up, fit_follow_ups
from interv.theory.routing import Projections
from interv.theory.search import ADDITIVE, ROUTING, Search, Trial, screening_size
from interv.theory.settings import PROTOCOLS

_KEY_NUMBERS = 2**27  # held at once


class Run:
    def __init__(self, model: nn.Module, episode: Episode, stages: Stages, images: ImageStore | None = None) -> None:
        self.episode, self.stages, self.splits, self.settings = episode, stages, episode.splits, episode.settings
        self.engine = Engine(model, episode.prompter, tick=lambda done: stages.advance(done), images=images)
        self.engine.require_head()
        self.sites, self.layers = all_sites(model), all_sites(model, "attn_logits")
        self.metric, self.protocol = METRICS[str(self.settings.scoring)], PROTOCOLS[self.settings.protocol]
        self.write = episode.prompter.prompts
        self.searched, self.confirming = (self.write([], half) for half in halves(self.splits.validation))
        self.validation = [prompt.query for prompt in (*self.searched, *self.confirming)]

    def trace(self) -> None:
        splits, engine = self.splits, self.engine
        fitting = self.write([], [*splits.estimation, *splits.predictor])
        queries = [*splits.estimation, *splits.predictor, *self.validation]
        traced = [Site("resid_pre", 0), *self.sites, *self.layers]
        traces = trace_contexts(engine, splits.demos, self.episode.counterfactuals, queries, traced, all_keys=False)
        sizes = {name: len(getattr(splits, name)) for name in NAMES if name != "test"}
        settings = {"seed": self.settings.seed, "protocol": self.settings.protocol}
        self.traces = replace(traces, splits=sizes, settings=settings)
        contexts = self.traces.explicit, self.traces.counterfactual, self.traces.zero_shot
        if not all(states.isfinite().all() for context in contexts for states in context.values()):
            raise IntervError(
                f"The model's activations overflow in {engine.anatomy.model.dtype}. Load it in bfloat16 or float32."
            )
        size = screening_size(len(self.searched))
        rounds = [part for part in (self.searched[:size], self.searched[size:]) if part]
        for prompts in (fitting, *rounds, self.confirming):
            engine.retain(prompts, traced)
        self.fitter = Fitter(
            self.traces,
            estimation=len(splits.estimation),
            predictor=len(splits.predictor),
            seed=self.settings.seed,
            edited_states=lambda edit, sites: engine.states(fitting, sites, edit),
            projections=self.projections(fitting),
            follow_up=self.follow_up(rounds[0]),
        )
        graders = [partial(engine.grade, part, metric=self.metric) for part in rounds]
        self.search = Search(self.fitter, self.sites, self.protocol, graders)
        zero_shot = torch.cat([*(grade([None]).correct[0] for grade in graders), self.confirm([None])[0]])
        explicit = engine.grade(self.write(splits.demos, self.validation), [None], self.metric).correct[0]
        self.baselines = zero_shot, explicit

    def projections(self, prompts: list[Prompt]) -> dict[int, Projections]:
        """Keys are reduced a few layers at a time, as all of a large model's would not fit in memory."""
        width, engine = max(len(prompt.ids) for prompt in prompts), self.engine
        queries = engine.states(prompts, [Site("q", site.layer) for site in self.layers])
        own, estimation = self.traces.own_keys[: len(prompts), -width:], slice(len(self.splits.estimation))
        at_once = max(1, _KEY_NUMBERS // (own.numel() * engine.anatomy.width(Site("k", 0))))
        return {
            layer: Projections.of(queries[Site("q", layer)], keys, own, estimation=estimation, seed=self.settings.seed)
            for start in range(0, len(self.layers), at_once)
            for layer, keys in engine.keys(prompts, range(len(self.layers))[start : start + at_once]).items()
        }

    def routing_rank(self, conditional: Recipe) -> int:
        """The most that stores no more numbers than the conditional edit's mean and basis, and at least 1."""
        anatomy, rank = self.engine.anatomy, self.fitter.subspace(conditional.sites[0], conditional.contrast).rank
        each = sum(anatomy.width(Site(kind, 0)) for kind in ("q", "k", "attn_logits"))
        return max(1, min(rank, (rank + 1) * anatomy.hidden_size // each))

    def follow_up(self, screening: list[Prompt]) -> Static | None:
        if not self.protocol.follow_up or self.settings.scoring == "options":
            return None
        stream = [site for site in self.sites if site.kind == "resid"]
        fitted = fit_follow_ups(self.engine, self.splits.demos, self.splits.estimation, stream, seed=self.settings.seed)
        return best_follow_up(self.engine, screening, fitted)

    def choose(self) -> dict[str, Trial]:
        best: dict[str, Trial] = {}
        for name in ADDITIVE:
            place, selection = name.split("_")
            with self.stages.stage(searching(name)):
                if place == "local":
                    best[name] = self.search.local(conditional=selection == "conditional")
                else:
                    best[name] = self.search.multi(best[f"local_{selection}"])
        with self.stages.stage(searching(ROUTING)):
            best[ROUTING] = self.search.routing(self.layers, self.routing_rank(best["local_conditional"].recipe))
        return best

    def confirm(self, edits: Edits) -> Bool[Tensor, "edit query"]:
        """Marks on the half of validation that the search does not see."""
        return self.engine.grade(self.confirming, edits, self.metric).correct

    def validate(self, recipes: list[Recipe]) -> Bool[Tensor, "recipe query"]:
        """Marks on all of validation, the searched half first."""
        searched = torch.stack([self.search.run([recipe])[0].correct for recipe in recipes])
        return torch.cat([searched, self.confirm([self.fitter.build(recipe) for recipe in recipes])], dim=1)

    def recovery(self, correct: Bool[Tensor, " query"], start: int = 0) -> float | None:
        """On the validation queries from `start`."""
        return statistics.part_recovery(correct, *self.baselines, start=start)

    def screened_recovery(self, recipe: Recipe) -> float | None:
        """On the screening queries; None if the recipe was not tried."""
        if recipe not in self.search.marks[0]:
            return None
        correct = self.search.run([recipe], screening=True)[0].correct
        return statistics.recovery(correct, *(marks[: len(correct)] for marks in self.baselines))

    def oracle_recovery(self, recipe: Recipe) -> float | None:
        """On the searched queries, of a local conditional edit that is given each one's true coefficients."""
        start = self.fitter.predictor.stop
        oracle = self._controls(recipe, self.traces, slice(start, start + len(self.searched)))["oracle"]
        return self.recovery(self.engine.grade(self.searched, [oracle], self.metric).correct[0])

    def support(self) -> dict[Site, float]:
        """Each attention and MLP output's recovery alone. Empty if there is no gain to recover."""
        if self.recovery(self.baselines[1]) is None:
            return {}
        return {probe.recipe.sites[0]: self.recovery(probe.correct) or 0.0 for probe in self.search.probes()}

    def additive_fit(self, edit: Intervention) -> float | None:
        """How much of the way to the explicit state the edit takes the last block's output, on validation."""
        last, held_out = self.sites[-1], slice(self.fitter.predictor.stop, None)
        edited = self.engine.states([*self.searched, *self.confirming], [last], edit)[last]
        return r_squared(self.traces.explicit[last][held_out], edited, self.traces.zero_shot[last][held_out])

    def halves(self, recipe: Recipe) -> dict[str, Intervention]:
        """An edit and its follow-up apart, to show which of them does the work."""
        if (follow_up := self.fitter.build(recipe).follow_up) is None:
            return {}
        return {"edit_alone": self.fitter.build(replace(recipe, follow_up=False)), "follow_up_alone": follow_up}

    def controls(self, recipe: Recipe) -> dict[str, Intervention]:
        """For the test queries, whose own traces the oracle needs."""
        (site,), splits = recipe.sites, self.splits
        swapped = self.episode.counterfactuals if recipe.contrast == "mapping" else []
        traces = trace_contexts(self.engine, splits.demos, swapped, splits.test, list({site, read_site(site)}))
        return self._controls(recipe, traces, slice(None))

    def _controls(self, recipe: Recipe, traces: Traces, part: slice) -> dict[str, Intervention]:
        edit, (site,) = self.fitter.build(recipe), recipe.sites
        assert isinstance(edit, Conditional)
        space, change = self.fitter.subspace(site, recipe.contrast), traces.change(site, recipe.contrast)[part]
        return controls(edit, space, recipe.scale, change, traces.zero_shot[edit.reads][part], seed=self.settings.seed)

    def prompt_bytes(self) -> int:
        """What the demonstrations take to keep: their keys and values in every layer."""
        anatomy, alone = self.engine.anatomy, self.searched[0]
        tokens = len(self.write(self.splits.demos, [alone.query])[0].ids) - len(alone.ids)
        return 2 * tokens * len(self.layers) * anatomy.width(Site("k", 0)) * anatomy.model.dtype.itemsize


def searching(family: str) -> str:
    return f"Searching {family.replace('_', ' ')} edits"
