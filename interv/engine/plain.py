"""The plain backend: whole prompts through the model's own `forward` and `generate`, with `record` and `intervene`.

The packed backend is tested against it, and it runs whatever that one cannot.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from interv.engine.backend import Answers, Edits, KeySink, Sink, Tick, Unfinished
from interv.engine.batching import Budget
from interv.engine.per_query import Batched
from interv.hooks.anatomy import Anatomy
from interv.hooks.edit import Edit
from interv.hooks.intervene import intervene
from interv.hooks.passes import replaced
from interv.hooks.record import record
from interv.hooks.sites import Site
from interv.tasks.prompts import Prompt, Prompter


def model_inputs(anatomy: Anatomy, prompter: Prompter, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
    """A left-padded batch on the model's device."""
    rows = [torch.from_numpy(prompt.ids).long() for prompt in prompts]
    pad = next(i for i in (prompter.tokenizer.pad_token_id, prompter.tokenizer.eos_token_id, 0) if i is not None)
    inputs = {
        "input_ids": pad_sequence(rows, batch_first=True, padding_value=pad, padding_side="left"),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left"),
    }
    return anatomy.placed(inputs | prompter.pixels([prompt.pictures for prompt in prompts]))


class Plain:
    def __init__(self, anatomy: Anatomy, prompter: Prompter, budget: Budget, tick: Tick) -> None:
        self.anatomy, self.prompter, self.budget, self.tick = anatomy, prompter, budget, tick

    def states(self, prompts: Sequence[Prompt], edit: Edit | None, sites: list[Site], sink: Sink) -> None:
        def work(part: slice, inputs: dict[str, Tensor]) -> None:
            with self._edited(edit, part), record(self.anatomy.model, sites) as states:
                self.anatomy.base(**_positioned(inputs), use_cache=False)
            found = dict(states)
            for site in (site for site in sites if site.has_keys):
                real = inputs["attention_mask"].bool()[:, *[None] * (site.axes - 1)]
                found[site] = found[site].where(real.to(found[site].device), 0)
            sink(part, found)

        self._batches(prompts, work)

    def endings(self, prompts: Sequence[Prompt], counts: Sequence[int], sites: list[Site]) -> list[dict[Site, Tensor]]:
        found = []

        def work(part: slice, inputs: dict[str, Tensor]) -> None:
            with record(self.anatomy.model, sites, at="all") as recording:
                self.anatomy.base(**_positioned(inputs), use_cache=False)
            states = {site: each.cpu() for site, each in recording.items()}
            found.extend([{s: states[s][row, -n:].clone() for s in sites} for row, n in enumerate(counts[part])])

        self._batches(prompts, work)
        return found

    def keys(self, prompts: Sequence[Prompt], layers: Sequence[int], sink: KeySink) -> None:
        def work(part: slice, inputs: dict[str, Tensor]) -> None:
            with record(self.anatomy.model, [Site("k", layer) for layer in layers], at="all") as states:
                self.anatomy.base(**_positioned(inputs), use_cache=False)
            for site, keys in states.items():
                sink(part, site.layer, keys.where(states.mask[:, :, None].to(keys.device), 0))

        self._batches(prompts, work)

    def score(self, prompts: Sequence[Prompt], edits: Edits, answers: Answers) -> Tensor:
        scores = torch.full((len(edits), len(prompts), max(map(len, answers))), -torch.inf)

        def work(part: slice, inputs: dict[str, Tensor]) -> None:
            lengths = inputs["attention_mask"].sum(dim=1)
            for index in range(max(map(len, answers[part]))):
                rows = [torch.tensor(row[index % len(row)], device=lengths.device) for row in answers[part]]
                targets = pad_sequence(rows, batch_first=True)
                real = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
                extra = {"input_ids": targets, "attention_mask": real}
                whole = _positioned(inputs | {k: torch.cat([inputs[k], v], dim=1) for k, v in extra.items()})
                exists = torch.tensor([index < len(row) for row in answers[part]])
                for number, edit in enumerate(edits):
                    with self._edited(edit, part, lengths):
                        logits = self.anatomy.model(
                            **whole, use_cache=False, logits_to_keep=targets.shape[1] + 1
                        ).logits
                    logprobs = (
                        logits[:, :-1].float().log_softmax(dim=-1).to(targets.device).gather(2, targets[..., None])
                    )
                    scores[number, part, index] = (logprobs[..., 0] * real).sum(dim=1).cpu().where(exists, -torch.inf)

        self._batches(prompts, work)
        return scores

    def generate(
        self, prompts: Sequence[Prompt], edits: Edits, unfinished: Unfinished, watched: Sequence[int]
    ) -> tuple[list[list[tuple[int, ...]]], Tensor]:
        answers: list[list[tuple[int, ...]]] = [[()] * len(prompts) for _ in edits]
        logprobs = torch.empty(len(edits), len(prompts))

        def work(part: slice, inputs: dict[str, Tensor]) -> None:
            for number, edit in enumerate(edits):
                with self._edited(edit, part):
                    answers[number][part], first = self._generate(
                        inputs, lambda q, ids: unfinished(part.start + q, ids)
                    )
                logprobs[number, part] = first.gather(1, torch.tensor(watched[part])[:, None])[:, 0]

        self._batches(prompts, work, room=self.prompter.format.max_new_tokens)
        return answers, logprobs

    def _generate(self, inputs: dict[str, Tensor], unfinished: Unfinished) -> tuple[list[tuple[int, ...]], Tensor]:
        rows, width = inputs["input_ids"].shape
        answers: list[tuple[int, ...]] = [()] * rows
        going = [True] * rows
        first: list[Tensor] = []

        def watch(_ids: Tensor, scores: Tensor) -> Tensor:
            first.extend([] if first else [scores.float().log_softmax(dim=-1).cpu()])
            return scores

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            for row, token in enumerate(ids[:, -1].tolist()):
                if going[row]:
                    answers[row] += (token,)
                    going[row] = unfinished(row, answers[row])
            # An edit to generated tokens needs one of them to run.
            return ~torch.tensor(going, device=ids.device) & (ids.shape[1] > width + 1)

        limit = min(max(2, self.prompter.format.max_new_tokens), self.prompter.window - width + 1)
        # A checkpoint's own settings (penalties, banned tokens) must not bend the greedy answer.
        with replaced(self.anatomy.model, "generation_config", GenerationConfig()):
            self.anatomy.model.generate(
                **inputs, max_new_tokens=limit, use_cache=True, logits_processor=[watch], stopping_criteria=[finished]
            )
        return answers, first[0]

    def _edited(self, edit: Edit | None, part: slice, lengths: Tensor | None = None) -> AbstractContextManager[None]:
        if edit is None:
            return nullcontext()
        return intervene(self.anatomy.model, Batched(edit, part), prompt_lengths=lengths)

    def _batches(
        self, prompts: Sequence[Prompt], work: Callable[[slice, dict[str, Tensor]], None], *, room: int = 0
    ) -> None:
        def batch(part: slice) -> None:
            work(part, model_inputs(self.anatomy, self.prompter, prompts[part]))
            self.tick(part.stop / len(prompts))

        # A prompt that may run into the end of the window goes alone, or it would cut its neighbours' answers short.
        width, roomy = max(len(prompt.ids) for prompt in prompts), self.prompter.window - room
        alone = max(width, self.budget.tokens)
        self.budget.each([width if len(prompt.ids) <= roomy else alone for prompt in prompts], batch)


def _positioned(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Count positions over real tokens, which a bare forward pass does not do by itself."""
    return inputs | {"position_ids": (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)}
