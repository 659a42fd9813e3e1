"""One model with one prompt format: checks a request, and sends each edit to the fastest backend that can run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from interv.engine.backend import Answers, Backend, Edits, Tick
from interv.engine.batching import Budget
from interv.engine.branches import can_branch
from interv.engine.features import ImageFeatures, ImageStore
from interv.engine.packed import Packed
from interv.engine.per_query import check_values
from interv.engine.plain import Plain
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.blocks import Blocks, borrowed
from interv.hooks.edit import Edit, check_edit
from interv.hooks.foreign import ChangedByHook, hooked_outside_stack, watching_hooks
from interv.hooks.sites import Site
from interv.tasks.example import Example
from interv.tasks.metrics import Metric
from interv.tasks.prompts import Prompt, Prompter


@dataclass(frozen=True)
class Graded:
    correct: Bool[Tensor, "edit query"]  # on the whole answer
    logprob: Float[Tensor, "edit query"]  # of the gold answer's first token or, with options, of the gold option


class Engine:
    """It keeps image features for as long as it lives, so make a new one after changing the model's weights."""

    def __init__(
        self,
        model: nn.Module,
        prompter: Prompter,
        *,
        fast: bool = True,
        batch_tokens: int | None = None,
        tick: Tick = lambda _: None,
        images: ImageStore | None = None,
    ) -> None:
        self.anatomy, self.prompter = Anatomy(model), prompter
        default = 1024 if self.anatomy.device.type == "cpu" else 8192
        budget = Budget(default if batch_tokens is None else batch_tokens)
        self.features = ImageFeatures(Blocks(self.anatomy), prompter, budget, images)
        self._plain = Plain(self.anatomy, prompter, budget, tick)
        packs = fast and Blocks.supports(self.anatomy)
        self._packed = Packed(Blocks(self.anatomy), budget, tick, self.features) if packs else None
        self._gold: dict[tuple[str, bool, str, bool], list[int]] = {}

    def retain(self, prompts: Sequence[Prompt], sites: Sequence[Site]) -> None:
        """Announce that many calls will pass these very prompts, with edits at `sites` or routing there."""
        if self._packed:
            self._packed.retain(prompts, sites)

    def accumulate(
        self, prompts: Sequence[Prompt], into: dict[Site, Tensor], *, weight: float = 1, edit: Edit | None = None
    ) -> None:
        """Add `weight` times each site's last-token activations to its [prompt, width] tensor.

        Attention logits are aligned at the last key, and the tensor's shape says how many keys are kept.
        """
        if edit is not None and isinstance(at := getattr(edit, "at", None), str) and at == "generated":
            raise IntervError('An edit with at="generated" never reaches the last prompt token. Use "answer".')
        added = False

        def sink(part: slice, states: dict[Site, Tensor]) -> None:
            nonlocal added
            # A batch is repeated if memory runs out, so everything is allocated before anything is added.
            arrived = {site: found[..., -into[site].shape[-1] :].to(into[site]) for site, found in states.items()}
            added = True
            for site, found in arrived.items():
                into[site][part, ..., -found.shape[-1] :].add_(found, alpha=weight)

        def work(backend: Backend, _indices: list[int]) -> None:
            if added:
                raise IntervError("A hook on this model began to change it part-way through. Pass fast=False.")
            backend.states(prompts, edit, list(into), sink)

        self._route(prompts, [edit], work)

    def zeros(self, count: int, sites: Sequence[Site], *, keys: int = 0) -> dict[Site, Tensor]:
        def shape(site: Site) -> tuple[int, ...]:
            return (self.anatomy.width(site), keys)[-site.axes :] if site.has_keys else (self.anatomy.width(site),)

        dtype = torch.promote_types(self.anatomy.model.dtype, torch.float32)
        return {site: torch.zeros(count, *shape(site), dtype=dtype, device="cpu") for site in sites}

    def states(
        self, prompts: Sequence[Prompt], sites: Sequence[Site], edit: Edit | None = None, *, keys: int | None = None
    ) -> dict[Site, Tensor]:
        states = self.zeros(len(prompts), sites, keys=keys or max(len(prompt.ids) for prompt in prompts))
        self.accumulate(prompts, states, edit=edit)
        return states

    def endings(self, prompts: Sequence[Prompt], counts: Sequence[int], sites: list[Site]) -> list[dict[Site, Tensor]]:
        """By prompt, each site's [token, width] activations at so many of its last tokens."""
        found: list[dict[Site, Tensor]] = []
        self._route(prompts, [None], lambda backend, _: found.extend(backend.endings(prompts, counts, sites)))
        return found

    def keys(self, prompts: Sequence[Prompt], layers: Sequence[int]) -> dict[int, Float[Tensor, "prompt key width"]]:
        """Every token's keys before rotary embedding, left-padded with zeros."""
        shape = len(prompts), max(len(prompt.ids) for prompt in prompts), self.anatomy.width(Site("k", 0))
        keys = {layer: torch.zeros(shape, device="cpu") for layer in layers}

        def sink(part: slice, layer: int, found: Tensor) -> None:
            keys[layer][part, -found.shape[1] :] = found

        self._route(prompts, [None], lambda backend, _: backend.keys(prompts, layers, sink))
        return keys

    def score(self, prompts: Sequence[Prompt], edits: Edits, answers: Answers) -> Float[Tensor, "edit prompt answer"]:
        self.require_head()
        scores = torch.empty(len(edits), len(prompts), max(map(len, answers)))

        def work(backend: Backend, indices: list[int]) -> None:
            scores[indices] = backend.score(prompts, [edits[index] for index in indices], answers)

        self._route(prompts, edits, work)
        return scores

    def forced(self, prompts: Sequence[Prompt], edit: Edit, answers: Sequence[Sequence[int]]) -> Tensor | None:
        """The logits for every token of the answers, with gradients if they are on. None if it needs whole prompts."""
        learning, found = torch.is_grad_enabled(), list[Tensor]()

        def work(backend: Backend, _indices: list[int]) -> None:
            if isinstance(backend, Packed):
                found.append(backend.forced(prompts, edit, answers, learning=learning))

        self._route(prompts, [edit], work)
        return found[0] if found else None

    def answer(self, prompts: Sequence[Prompt], edits: Edits) -> list[list[str]]:
        """By edit and prompt: the greedy answer, or the likeliest option where there are options."""
        if self._has_options(prompts):
            return self._choose(prompts, edits)[0]
        return self._generate(prompts, edits, lambda *_: True, [0] * len(prompts))[0]

    def grade(self, prompts: Sequence[Prompt], edits: Edits, metric: Metric) -> Graded:
        """As `answer` would be marked, but an answer is abandoned at the token that makes it wrong."""
        queries, stop = [prompt.query for prompt in prompts], self.prompter.stop
        if self._has_options(prompts):
            for query in queries:
                if query.output not in self._options(query):
                    raise IntervError(f"{query.where}: the output {query.output!r} is not among its options. Add it.")
            texts, scores = self._choose(prompts, edits)
            gold = torch.tensor([self._options(query).index(query.output) for query in queries])
            logprob = scores.log_softmax(dim=2)[:, torch.arange(len(queries)), gold]
        else:
            firsts = [self.answer_ids(query, query.output)[0] for query in queries]
            texts, logprob = self._generate(
                prompts, edits, lambda q, text: metric.reachable(text, queries[q], stop), firsts
            )
        return Graded(torch.tensor([list(map(metric.correct, row, queries)) for row in texts]), logprob)

    def answer_ids(self, query: Example, answer: str, *, ended: bool = False) -> list[int]:
        key = query.input, query.image is None, answer, ended
        if key not in self._gold:
            self._gold[key] = self.prompter.answer_ids(query, answer, ended=ended)
        return self._gold[key]

    def _options(self, query: Example) -> tuple[str, ...]:
        return tuple(dict.fromkeys(query.options or self.prompter.format.options))

    def _has_options(self, prompts: Sequence[Prompt]) -> bool:
        without = [prompt.query for prompt in prompts if not self._options(prompt.query)]
        if 0 < len(without) < len(prompts):
            raise IntervError(f"{without[0].where} lists no options, and other examples do. Give them to all or none.")
        return not without

    def _choose(self, prompts: Sequence[Prompt], edits: Edits) -> tuple[list[list[str]], Tensor]:
        options, answers = [self._options(prompt.query) for prompt in prompts], []
        for prompt, texts in zip(prompts, options, strict=True):
            ids = [self.answer_ids(prompt.query, text) for text in texts]
            # An option that begins another is always the likelier of the two, unless its end is scored as well.
            if any(short == long[: len(short)] for short in ids for long in ids if len(short) < len(long)):
                ids = [self.answer_ids(prompt.query, text, ended=True) for text in texts]
            self.prompter.check_length(prompt, room=max(map(len, ids)))
            answers.append(ids)
        scores = self.score(prompts, edits, answers)
        return [[texts[i] for texts, i in zip(options, row, strict=True)] for row in scores.argmax(2).tolist()], scores

    def _generate(
        self, prompts: Sequence[Prompt], edits: Edits, wanted: Callable[[int, str], bool], watched: list[int]
    ) -> tuple[list[list[str]], Tensor]:
        self.require_head()
        prompter, stop, decode = self.prompter, self.prompter.stop, cache(self.prompter.decode)
        ends: Any = self.anatomy.model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), *prompter.end_ids}

        def unfinished(query: int, ids: tuple[int, ...]) -> bool:
            limit = min(prompter.format.max_new_tokens, prompter.window - len(prompts[query].ids) + 1)
            if ids[-1] in ends or len(ids) >= limit:
                return False
            return not (stop and stop in decode(ids)) and wanted(query, decode(ids))

        def text(ids: tuple[int, ...]) -> str:
            whole = decode(ids[:-1] if ids[-1] in ends else ids)
            return (whole.partition(stop)[0] if stop else whole).strip()

        texts: list[list[str]] = [[] for _ in edits]
        logprobs = torch.empty(len(edits), len(prompts))

        def work(backend: Backend, indices: list[int]) -> None:
            answers, logprobs[indices] = backend.generate(prompts, [edits[i] for i in indices], unfinished, watched)
            for index, row in zip(indices, answers, strict=True):
                texts[index] = list(map(text, row))

        self._route(prompts, edits, work)
        return texts, logprobs

    def require_head(self) -> None:
        if not self.anatomy.model.can_generate() or self.anatomy.layout.final_norm is None:
            raise IntervError(
                f"{type(self.anatomy.model).__name__} does not predict next tokens. Use a causal model with its "
                "language-model head, as iv.load_model returns it."
            )

    def _route(self, prompts: Sequence[Prompt], edits: Edits, work: Callable[[Backend, list[int]], None]) -> None:
        """Call `work` with each backend that is needed, and the indices of its edits."""
        for edit in edits:
            if edit is not None:
                check_edit(self.anatomy, edit)
                check_values(edit, len(prompts))
        packed = [index for index, edit in enumerate(edits) if can_branch(edit)]
        if self._packed and packed and not hooked_outside_stack(self.anatomy):
            try:
                with borrowed(self.anatomy), watching_hooks(self.anatomy):
                    work(self._packed, packed)
            except ChangedByHook:
                self._packed, packed = None, []
        else:
            packed = []
        if plain := sorted(set(range(len(edits))) - set(packed)):
            with borrowed(self.anatomy):
                work(self._plain, plain)
