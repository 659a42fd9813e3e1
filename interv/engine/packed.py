"""The fast backend: images encoded once, one shared prefix, queries packed without padding, edits as branches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interv.engine.attention import SHARED, Segment, Tree, TreeAttention
from interv.engine.backend import Answers, Edits, KeySink, Sink, Tick, Unfinished
from interv.engine.batching import Budget
from interv.engine.branches import Branches, Lanes, first_layer, recorders, routed_layers, starting_points
from interv.engine.features import ImageFeatures
from interv.engine.kernels import fast_linear
from interv.hooks.blocks import Blocks
from interv.hooks.edit import Edit
from interv.hooks.sites import Site
from interv.tasks.prompts import Prompt

_LOGITS_AT_ONCE = 128  # rows: with a large vocabulary, logits are the biggest tensor of a pass
_RETAINED_BYTES = 2**30  # for each list of prompts


@dataclass(frozen=True)
class _Retained:
    sites: set[Site]
    key_layers: set[int]
    batches: dict[tuple[int, int], Branches]


class Packed:
    def __init__(self, blocks: Blocks, budget: Budget, tick: Tick, features: ImageFeatures) -> None:
        self.blocks, self.budget, self.tick, self.features = blocks, budget, tick, features
        self.depth = len(blocks.anatomy.blocks)
        self._retained: dict[tuple[Prompt, ...], _Retained] = {}

    def retain(self, prompts: Sequence[Prompt], sites: Sequence[Site]) -> None:
        """Keep the unedited pass over these very prompts, with its states at `sites`, for later calls."""
        entries = {Site("resid_pre", layer) for layer in range(self.depth)}
        routed = {site.layer for site in sites if site.has_keys}
        self._retained[tuple(prompts)] = _Retained(entries | {s for s in sites if not s.has_keys}, routed, {})

    def states(self, prompts: Sequence[Prompt], edit: Edit | None, sites: list[Site], sink: Sink) -> None:
        def work(part: slice, branches: Branches) -> None:
            states = {site: branches.states[site] for site in sites}
            if edit:  # a lane overwrites the states from its first layer on
                lanes = branches.last_tokens([0])
                branches.run(lanes, [edit], visitors=recorders(sites, torch.from_numpy(lanes.lane), states))
            sink(part, states)

        depth = 1 + max(site.layer for site in (*sites, *(edit.sites if edit else ())))
        self._batches(prompts, [edit] if edit else [], work, depth=depth, record=sites)

    def endings(self, prompts: Sequence[Prompt], counts: Sequence[int], sites: list[Site]) -> list[dict[Site, Tensor]]:
        begun = [replace(each, ids=each.ids[: len(each.ids) - n + 1]) for each, n in zip(prompts, counts, strict=True)]
        length, pictures = shared_prefix(begun, self.blocks.anatomy.image_token_id)
        depth, found = 1 + max(site.layer for site in sites), list[dict[Site, Tensor]]()

        def batch(part: slice) -> None:
            ids = [prompt.ids[length:] for prompt in prompts[part]]
            images = self.features.of([each for prompt in prompts[part] for each in prompt.pictures[pictures:]])
            options: dict[str, Any] = {"first": part.start, "depth": depth, "key_layers": set(), "keep": False}
            states = Branches(self.blocks, prefix, ids, images, record=sites, endings=counts[part], **options).states
            by_site = [states[site].cpu().split(list(counts[part])) for site in sites]
            found.extend(dict(zip(sites, each, strict=True)) for each in zip(*by_site, strict=True))
            self.tick(part.stop / len(prompts))

        with self.blocks.opened(), fast_linear(self.blocks.anatomy.device):
            prefix = [self._prefix(prompts[0], length, pictures, depth, set())] if length else []
            self.budget.each([len(prompt.ids) - length for prompt in prompts], batch)
        return found

    def keys(self, prompts: Sequence[Prompt], layers: Sequence[int], sink: KeySink) -> None:
        def work(part: slice, branches: Branches) -> None:
            for layer in layers:
                sink(part, layer, branches.keys(layer))

        self._batches(prompts, [], work, depth=1 + max(layers), key_layers=layers)

    def score(self, prompts: Sequence[Prompt], edits: Edits, answers: Answers) -> Tensor:
        width = max(map(len, answers))
        scores = torch.empty(len(edits), len(prompts), width)

        def work(part: slice, branches: Branches) -> None:
            mine, out = answers[part], scores[:, part]
            firsts = torch.tensor([[answer[0] for answer in row] + [0] * (width - len(row)) for row in mine])
            out[:] = self._first_step(part, len(prompts), branches, edits, firsts)[1]
            for query, row in enumerate(mine):
                out[:, query, len(row) :] = -torch.inf
            longer = [
                (query, edit, index)
                for query, row in enumerate(mine)
                for edit in range(len(edits))
                for index, answer in enumerate(row)
                if len(answer) > 1
            ]

            def rest(chunk: slice) -> None:
                query, edit, index = np.array(longer[chunk]).T
                chosen = [mine[q][i] for q, i in zip(query, index, strict=True)]
                lanes = branches.continued(query, edit, [answer[:-1] for answer in chosen])
                hidden = branches.run(lanes, edits)[torch.from_numpy(lanes.step > 0)]
                targets = torch.tensor([[token] for answer in chosen for token in answer[1:]])
                logprobs = self._read_out(hidden, targets)[1][:, 0]
                lane = torch.from_numpy(lanes.lane[lanes.step > 0])
                out[edit, query, index] += torch.zeros(len(chosen)).index_add(0, lane, logprobs)

            self.budget.each([len(mine[query][index]) for query, _, index in longer], rest)

        self._batches(prompts, edits, work, depth=self.depth)
        return scores

    def forced(
        self, prompts: Sequence[Prompt], edit: Edit, answers: Sequence[Sequence[int]], *, learning: bool
    ) -> Tensor:
        """The logits for every token of the answers, end to end. With `learning`, gradients reach the edit."""
        found = []

        def work(part: slice, branches: Branches) -> None:
            query = np.arange(part.stop - part.start)
            with torch.set_grad_enabled(learning):
                lanes = branches.continued(query, 0 * query, [answer[:-1] for answer in answers[part]])
                found.append(self.blocks.logits(branches.run(lanes, [edit])))

        self._batches(prompts, [edit], work, depth=self.depth)
        with torch.set_grad_enabled(learning):
            return torch.cat(found)

    def generate(
        self, prompts: Sequence[Prompt], edits: Edits, unfinished: Unfinished, watched: Sequence[int]
    ) -> tuple[list[list[tuple[int, ...]]], Tensor]:
        answers: list[list[tuple[int, ...]]] = [[()] * len(prompts) for _ in edits]
        logprobs = torch.empty(len(edits), len(prompts))

        def work(part: slice, branches: Branches) -> None:
            best, scores = self._first_step(part, len(prompts), branches, edits, torch.tensor(watched[part])[:, None])
            logprobs[:, part] = scores[:, :, 0]
            for edit, row in enumerate(best.tolist()):
                answers[edit][part] = [(token,) for token in row]
            # Most candidate edits end at their first token. The few lanes that go on are pooled across edits.
            going = [
                (query - part.start, edit)
                for query in range(part.start, part.stop)
                for edit in range(len(edits))
                if unfinished(query, answers[edit][query])
            ]

            def rest(chunk: slice) -> None:
                query, edit = np.array(going[chunk]).T
                begun: list[tuple[int, ...]] = [(int(token),) for token in best[edit, query]]
                done = self._continue(
                    branches, edits, query, edit, begun, lambda q, ids: unfinished(part.start + q, ids)
                )
                for q, e, ids in zip(query, edit, done, strict=True):
                    answers[e][part.start + q] = ids

            self.budget.each([2] * len(going), rest)

        self._batches(prompts, edits, work, depth=self.depth)
        return answers, logprobs

    def _batches(
        self,
        prompts: Sequence[Prompt],
        edits: Edits,
        work: Callable[[slice, Branches], None],
        *,
        depth: int,
        record: Sequence[Site] = (),
        key_layers: Sequence[int] = (),
    ) -> None:
        length, pictures = shared_prefix(prompts, self.blocks.anatomy.image_token_id)
        sites, layers = {*record, *starting_points(edits, depth)}, {*key_layers, *routed_layers(edits)}
        retained = self._retained.get(tuple(prompts))
        if retained:
            depth, sites, layers = self.depth, sites | retained.sites, layers | retained.key_layers
        prefix = cache(lambda: [self._prefix(prompts[0], length, pictures, depth, layers)] if length else [])

        def batch(part: slice) -> None:
            branches = retained.batches.get((part.start, part.stop)) if retained else None
            if branches is None or not (sites <= branches.states.keys() and layers <= branches.key_layers):
                ids = [prompt.ids[length:] for prompt in prompts[part]]
                images = self.features.of([each for prompt in prompts[part] for each in prompt.pictures[pictures:]])
                keep = bool(edits or retained)
                branches = Branches(
                    self.blocks,
                    prefix(),
                    ids,
                    images,
                    first=part.start,
                    depth=depth,
                    record=sites,
                    key_layers=layers,
                    keep=keep,
                )
                if retained and sum(b.nbytes for b in (branches, *retained.batches.values())) <= _RETAINED_BYTES:
                    retained.batches[part.start, part.stop] = branches
            work(part, branches)
            self.tick(part.stop / len(prompts))

        with self.blocks.opened(), fast_linear(self.blocks.anatomy.device):
            self.budget.each([len(prompt.ids) - length for prompt in prompts], batch)

    def _prefix(self, prompt: Prompt, length: int, pictures: int, depth: int, key_layers: set[int]) -> Segment:
        positions, shared = np.arange(length), np.full(length, SHARED)
        attention = TreeAttention(
            Tree(shared, shared, positions, positions), [], window=self.blocks.anatomy.window, keep=True
        )
        images = self.features.of(prompt.pictures[:pictures])
        embeddings = self.blocks.embed(torch.from_numpy(prompt.ids[:length]).long(), images)
        visitors = attention.segment.key_recorders(key_layers)
        self.blocks.run(embeddings, torch.from_numpy(positions), attention, range(depth), visitors=visitors)
        return attention.segment

    def _first_step(
        self, part: slice, total: int, branches: Branches, edits: Edits, watched: Tensor
    ) -> tuple[Tensor, Tensor]:
        """By edit and query, the likeliest first token and the log-probabilities of the query's `watched` tokens."""
        best = torch.empty(len(edits), len(watched), dtype=torch.long)
        logprobs = torch.empty(len(edits), *watched.shape)
        done = 0
        for group in self._groups(edits, len(watched)):
            lanes = branches.last_tokens(group)
            found = self._read_out(branches.run(lanes, edits), watched[lanes.query])
            best[lanes.edit, lanes.query], logprobs[lanes.edit, lanes.query] = found
            done += len(group)
            self.tick((part.start + len(watched) * done / len(edits)) / total)
        return best, logprobs

    def _groups(self, edits: Edits, queries: int) -> Iterator[list[int]]:
        """Edits to run together: those that start at one layer, and the next too while the pass would be small."""
        starts = [first_layer(edit, self.depth) for edit in edits]
        group: list[int] = []
        for index in sorted(range(len(edits)), key=starts.__getitem__):
            rows = len(group) * queries
            later = group and starts[index] > starts[group[-1]]
            if group and (rows + queries > self.budget.tokens or (later and rows >= self.budget.tokens // 4)):
                yield group
                group = []
            group.append(index)
        yield group

    def _continue(
        self,
        branches: Branches,
        edits: Edits,
        query: np.ndarray,
        edit: np.ndarray,
        answers: list[tuple[int, ...]],
        unfinished: Unfinished,
    ) -> list[tuple[int, ...]]:
        history: list[Segment] = []
        hidden = branches.run(branches.continued(query, edit, answers), edits, history=history)[1::2]
        active = np.arange(len(answers))
        while True:
            tokens = self._read_out(hidden, torch.empty(len(active), 0, dtype=torch.long))[0].tolist()
            for lane, token in zip(active, tokens, strict=True):
                answers[lane] += (token,)
            active = np.array([lane for lane in active if unfinished(query[lane], answers[lane])])
            if not len(active):
                return answers
            steps, newest = np.array([(len(answers[lane]), answers[lane][-1]) for lane in active]).T
            hidden = branches.run(Lanes(query[active], edit[active], active, steps, newest), edits, history=history)

    def _read_out(self, hidden: Tensor, watched: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's likeliest next token, and the log-probabilities of its `watched` tokens."""
        best, logprobs = [], []
        for rows, tokens in zip(hidden.split(_LOGITS_AT_ONCE), watched.split(_LOGITS_AT_ONCE), strict=True):
            logits = self.blocks.logits(rows)
            top, token = logits.max(dim=1, keepdim=True)
            chosen = logits.gather(1, tokens.to(logits.device)) - top
            best.append(token[:, 0])
            logprobs.append(
                chosen - logits.sub_(top).exp_().sum(dim=1, keepdim=True).log() if tokens.numel() else chosen
            )
        return torch.cat(best).cpu(), torch.cat(logprobs).cpu()


def shared_prefix(prompts: Sequence[Prompt], image_token_id: int | None) -> tuple[int, int]:
    """The tokens and pictures that all prompts begin with. It leaves each its last token, and splits no image."""
    first = prompts[0]
    length, pictures = min(len(prompt.ids) for prompt in prompts) - 1, len(first.pictures)
    for prompt in prompts[1:]:
        differing = np.flatnonzero(prompt.ids[:length] != first.ids[:length])
        length = int(differing[0]) if len(differing) else length
        same = [ours.key == theirs.key for ours, theirs in zip(first.pictures, prompt.pictures, strict=False)]
        pictures = min(pictures, [*same, False].index(False))
    placeholders = np.flatnonzero(first.ids[:length] == image_token_id)
    ends = np.cumsum([0, *(picture.tokens for picture in first.pictures[:pictures])])
    pictures = int(np.searchsorted(ends, len(placeholders), side="right")) - 1
    return int(placeholders[ends[pictures]]) if ends[pictures] < len(placeholders) else length, pictures
