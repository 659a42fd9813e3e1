"""What every method is given: one episode's splits, and the engine."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from interv.engine.engine import Engine
from interv.engine.tutor import Lesson, Tutor
from interv.hooks.anatomy import sites
from interv.hooks.identity import ModelIdentity
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.progress import Stages
from interv.tasks.example import Example
from interv.tasks.metrics import METRICS
from interv.tasks.prompts import Prompt
from interv.tasks.splits import halves
from interv.theory.episode import Episode

Choice = TypeVar("Choice")


class Lab:
    """The test split is not within reach. With `original`, a method keeps its published timing, scale and rates."""

    def __init__(self, engine: Engine, episode: Episode, stages: Stages, *, original: bool = False) -> None:
        engine.require_head()
        self.engine, self.anatomy, self.stages, self.original = engine, engine.anatomy, stages, original
        self.demos, self.counterfactuals = episode.splits.demos, episode.counterfactuals
        self.estimation, self.validation = episode.splits.estimation, episode.splits.validation
        self.training = [*self.estimation, *episode.splits.predictor]
        self.write, self.tutor = episode.prompter.prompts, Tutor(engine, self.demos)
        self.metric, self.seed = METRICS[str(episode.settings.scoring)], episode.settings.seed

    def sites(self, *kinds: str) -> list[Site]:
        return sites(self.anatomy.model, *kinds)

    def random(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def tried(self, published: Choice, *others: Choice) -> tuple[Choice, ...]:
        return (published,) if self.original else (published, *others)

    def means(self, sites: Sequence[Site], prompts: Sequence[Prompt] | None = None) -> dict[Site, Tensor]:
        """Of the last token's states, by default of the estimation queries under the demonstrations."""
        states = self.engine.states(prompts or self.write(self.demos, self.estimation), sites)
        return {site: each.mean(dim=0) for site, each in states.items()}

    def first_token_logprobs(self, prompts: Sequence[Prompt], edits: Sequence[Intervention | None]) -> Tensor:
        """[edit, prompt], from one batched sweep. A lone space, as before a digit, is scored with the next token."""

        def opening(query: Example) -> list[int]:
            ids, decode = self.engine.answer_ids(query, query.output), self.engine.prompter.decode
            return next((ids[:end] for end in range(1, len(ids)) if decode(ids[:end]).strip()), ids)

        firsts = [[opening(each.query)] for each in prompts]
        return self.engine.score(prompts, edits, firsts)[:, :, 0]

    def best(self, candidates: Iterable[Intervention]) -> Intervention:
        """On validation, by whole answers and then by the right answer's log-probability."""
        if len(edits := list(candidates)) == 1:
            return edits[0]
        graded = self.engine.grade(self.write([], self.validation), edits, self.metric)
        merits = zip(
            graded.correct.sum(dim=1).tolist(),
            graded.logprob.nan_to_num(nan=-torch.inf).mean(dim=1).tolist(),
            strict=True,
        )
        return max(zip(edits, merits, strict=True), key=lambda pair: pair[1])[0]

    @cached_property
    def lessons(self) -> list[Lesson]:
        return self.tutor.lessons(self.training)

    @cached_property
    def checks(self) -> list[Lesson]:
        """The half of validation that decides when training stops."""
        return self.tutor.lessons(halves(self.validation)[0])

    def signed(self, edit: Intervention) -> Intervention:
        edit.identity, edit.format = ModelIdentity.of(self.anatomy), self.engine.prompter.format
        return edit
