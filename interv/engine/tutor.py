"""Passes for training an edit: a student that answers alone under the edit, and a teacher that sees demonstrations."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from interv.engine.engine import Engine
from interv.engine.kernels import fast_linear
from interv.hooks.blocks import Blocks, borrowed
from interv.hooks.edit import Edit
from interv.hooks.intervene import intervene
from interv.hooks.record import record
from interv.hooks.sites import Site
from interv.tasks.example import Example
from interv.tasks.prompts import Prompt

_HELD_BYTES = 2**32  # of keys and values
_COMPARED = 32  # of a prompt's last tokens, since a teacher's states for a whole image would not fit in memory


@dataclass(frozen=True, eq=False)
class Lesson:
    alone: Prompt
    explicit: Prompt
    answer: list[int]  # with the token that ends it

    def read(self, prompt: Prompt, *, ended: bool = False) -> Prompt:
        """One of its prompts, followed by as much of the answer as a model is fed."""
        return replace(prompt, ids=np.append(prompt.ids, self.answer[: None if ended else -1]).astype(np.int32))

    @property
    def compared(self) -> int:
        """The last tokens that student and teacher have in common: the query's, then the answer's."""
        return max(1, min(_COMPARED, self.alone.shared_ending(self.explicit))) + len(self.answer) - 1


@dataclass(frozen=True)
class Attempt:
    """A batch of lessons. Tokens lie end to end, one lesson after another."""

    logits: Float[Tensor, "token vocabulary"]  # for the answers' tokens
    targets: Int[Tensor, " token"]
    states: dict[Site, Float[Tensor, "compared width"]]
    text_loss: Tensor | None  # the cross-entropy of all the text, the prompt's included

    @property
    def loss(self) -> Tensor:
        return cross_entropy(self.logits, self.targets)


class Tutor:
    def __init__(self, engine: Engine, demos: Sequence[Example]) -> None:
        self.engine, self.demos, self.blocks = engine, demos, Blocks(engine.anatomy)
        self._last = Site("resid", len(engine.anatomy.blocks) - 1)
        self._held = 0
        self._kept: dict[tuple[Lesson, bool], dict[Site, Tensor]] = {}

    def lessons(self, queries: Sequence[Example]) -> list[Lesson]:
        alone, explicit = (self.engine.prompter.prompts(shown, queries) for shown in ([], self.demos))
        answers = [self.engine.answer_ids(query, query.output, ended=True) for query in queries]
        return list(map(Lesson, alone, explicit, answers))

    def prepare(self, lessons: Sequence[Lesson], sites: Sequence[Site] = (), *, explicit: bool = True) -> None:
        """Run the unedited model once, with the demonstrations or without, for `states` and `logits`."""
        sites = [*dict.fromkeys([*sites, self._last])]
        if new := [each for each in lessons if not self._kept.get((each, explicit), {}).keys() >= set(sites)]:
            prompts = [each.read(each.explicit if explicit else each.alone) for each in new]
            found = self.engine.endings(prompts, [each.compared for each in new], sites)
            for each, states in zip(new, found, strict=True):
                self._kept.setdefault((each, explicit), {}).update(states)

    def states(self, lessons: Sequence[Lesson], site: Site) -> Float[Tensor, "compared width"]:
        return torch.cat([self._kept[each, True][site] for each in lessons]).to(self.engine.anatomy.device).float()

    def logits(self, lessons: Sequence[Lesson], *, explicit: bool = True) -> Float[Tensor, "token vocabulary"]:
        hidden = torch.cat([self._kept[each, explicit][self._last][-len(each.answer) :] for each in lessons])
        with torch.no_grad():
            return self.blocks.logits(hidden.to(self.engine.anatomy.device))

    def hold(self, batches: Iterable[Sequence[Lesson]]) -> None:
        """Announce batches that will recur. An edit that spares their prompts then runs on the answers alone."""
        anatomy = self.engine.anatomy
        each_token = 2 * len(anatomy.blocks) * anatomy.width(Site("k", 0)) * anatomy.model.dtype.itemsize
        for batch in batches:
            self._held += each_token * sum(len(each.alone.ids) for each in batch)
            if self._held <= _HELD_BYTES:
                self.engine.retain([each.alone for each in batch], [])

    def attempt(
        self,
        lessons: Sequence[Lesson],
        edit: Edit | None,
        sites: Sequence[Site] = (),
        *,
        text: bool = False,
        whole: bool = False,
    ) -> Attempt:
        """Gradients reach the edit if they are enabled. `whole` forbids running on the answers alone."""
        anatomy, learning, written = self.engine.anatomy, torch.is_grad_enabled(), [each.answer for each in lessons]
        if edit is not None and not (sites or text or whole):
            found = self.engine.forced([each.alone for each in lessons], edit, written)
            if found is not None:
                return Attempt(found, torch.tensor([*chain(*written)], device=found.device), {}, None)
        rows = [torch.from_numpy(each.read(each.alone, ended=True).ids).long() for each in lessons]
        inputs, targets = ([row[part] for row in rows] for part in (slice(-1), slice(1, None)))
        ids = pad_sequence(targets, batch_first=True).to(anatomy.device)
        ends = torch.tensor(list(map(len, inputs)), device=anatomy.device)[:, None]
        behind = ends - torch.arange(ids.shape[1], device=anatomy.device)  # 1 at a row's last token

        def last(counts: list[int]) -> Tensor:
            return (behind > 0) & (behind <= torch.tensor(counts, device=anatomy.device)[:, None])

        with borrowed(anatomy), ExitStack() as stack:
            with fast_linear(anatomy.device):
                images = [self.engine.features.of(each.alone.pictures) for each in lessons]
            embeddings = pad_sequence(list(map(self.blocks.embed, inputs, images)), batch_first=True)
            stack.enter_context(torch.enable_grad() if learning else fast_linear(anatomy.device))
            if edit is not None:
                lengths = [len(each.alone.ids) for each in lessons]
                stack.enter_context(intervene(anatomy.model, edit, prompt_lengths=lengths))
            recorded = stack.enter_context(record(anatomy.model, sites, at="all", detach=False)) if sites else {}
            hidden = anatomy.base(inputs_embeds=embeddings, attention_mask=(behind > 0).long(), use_cache=False)[0]
            answers = last([len(each.answer) for each in lessons])
            words = (behind > 0) & (ids != (-1 if anatomy.image_token_id is None else anatomy.image_token_id))
            scored = words if text else answers
            logits = anatomy.logits(hidden[scored])
            compared = last([each.compared for each in lessons])
            return Attempt(
                logits[answers[scored]],
                ids[answers],
                {site: recorded[site][compared].float() for site in sites},
                cross_entropy(logits, ids[scored]) if text else None,
            )
