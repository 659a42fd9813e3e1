"""A batch of queries, run once, from which edited continuations branch.

An edit at the last prompt token changes nothing before that token or below its layer. So each (query, edit) pair is
a lane that recomputes that token alone, from the edited layer if nothing is to follow it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interv.engine.attention import SHARED, Segment, Tree, TreeAttention
from interv.engine.backend import Edits
from interv.engine.per_query import values_for
from interv.engine.routing import Routed, RoutedAttention
from interv.hooks.anatomy import Visitor
from interv.hooks.blocks import Blocks
from interv.hooks.edit import Edit, gated, parts, routes
from interv.hooks.logits import attention_logits
from interv.hooks.sites import Site
from interv.hooks.tokens import select_by_offset

States = dict[Site, Tensor]


def can_branch(edit: Edit | None) -> bool:
    """Whether the edit leaves the prompt alone up to its last token, and lanes can carry it."""
    if edit is None:
        return True
    sites = {site for part in parts(edit) for site in part.sites}
    # Lanes share one hook a site, which cannot keep each edit's own order between a head and the whole that holds it.
    nested = any(site.head is not None and Site(site.kind, site.layer) in sites for site in sites)
    return not nested and all(map(_suits_lanes, parts(edit)))


def _suits_lanes(edit: Edit) -> bool:
    if routes(edit):
        return edit.at == "last"
    late = isinstance(edit.at, str) and edit.at in ("last", "answer", "generated")
    return late and not gated(edit) and not any(site.has_keys for site in edit.sites)


def first_layer(edit: Edit | None, depth: int) -> int:
    return depth - 1 if edit is None else min(site.layer for site in edit.sites)


def starting_points(edits: Edits, depth: int) -> set[Site]:
    """The unedited states that lanes for these edits start from or read."""
    entries = {Site("resid_pre", first_layer(edit, depth)) for edit in edits}
    return entries | {part.reads for edit in edits if edit for part in parts(edit) if part.reads}


def routed_layers(edits: Edits) -> set[int]:
    return {site.layer for edit in edits if edit and routes(edit) for site in edit.sites}


def recorders(sites: Iterable[Site], rows: Tensor, into: States) -> list[tuple[Site, Visitor]]:
    def keep(site: Site, activation: Tensor) -> None:
        into[site] = activation[0, rows.to(activation.device)]

    return [(site, partial(keep, site)) for site in sites]


def _key_places(shared: int, counts: np.ndarray) -> tuple[Tensor, Tensor]:
    """[query, key]: where each left-padded prompt's tokens lie in the packed row, and which are not padding."""
    position = np.arange(shared + counts.max()) - (counts.max() - counts)[:, None]
    index = np.where(position < shared, position.clip(min=0), position + (counts.cumsum() - counts)[:, None])
    return torch.from_numpy(index), torch.from_numpy(position >= 0)


@dataclass(frozen=True)
class Lanes:
    """Tokens to run, sorted by query. Each field has one entry a token."""

    query: np.ndarray
    edit: np.ndarray
    lane: np.ndarray
    step: np.ndarray  # 0 for the last prompt token, 1 for the first token of the answer
    token: np.ndarray


class Branches:
    def __init__(
        self,
        blocks: Blocks,
        prefix: list[Segment],
        ids: list[np.ndarray],
        images: list[Tensor],
        *,
        first: int,
        depth: int,
        record: Iterable[Site],
        key_layers: set[int],
        keep: bool,
        endings: Sequence[int] = (),
    ) -> None:
        """Run the queries' own tokens, `ids`, through `depth` layers. Lanes can follow only with `keep`.

        `first` is the first query's place in the whole call. With `endings`, so many of each query's last tokens are
        recorded, one after another, in place of its last alone.
        """
        self.blocks, self.first, self.depth, self.key_layers = blocks, first, depth, key_layers
        start, counts = sum(len(segment.tree.query) for segment in prefix), np.array([len(row) for row in ids])
        self.last_position, self.last_token = start + counts - 1, np.array([row[-1] for row in ids])
        positions = np.concatenate([start + np.arange(count) for count in counts])
        tree = Tree(np.repeat(np.arange(len(ids)), counts), np.full_like(positions, SHARED), positions, positions)
        attention = TreeAttention(tree, prefix, window=blocks.anatomy.window, keep=keep)
        self.past = [*prefix, attention.segment]

        self._places = cache(partial(_key_places, start, counts))
        self.states: States = {}
        last, record = torch.from_numpy(counts.cumsum() - 1), list(record)
        rows = (
            torch.cat([end - torch.arange(n).flip(0) for end, n in zip(last, endings, strict=True)])
            if endings
            else last
        )
        visitors = recorders((site for site in record if not site.has_keys), rows, self.states)
        visitors += attention.segment.key_recorders(key_layers)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if wanted := [site for site in record if site.has_keys and site.layer == layer]:
                keys = torch.cat([*(segment.keys[layer] for segment in prefix), key], dim=1)
                places, real = (each[:, None].to(key.device) for each in self._places())
                logits = attention_logits(query[None, :, last], keys[None], scale)[0]
                logits = logits.take_along_dim(places, dim=2).where(real, 0)
                self.states |= {site: logits if site.head is None else logits[:, site.head] for site in wanted}
            return attention(layer, query, key, value, scale)

        embeddings = blocks.embed(torch.from_numpy(np.concatenate(ids)).long(), images)
        blocks.run(embeddings, torch.from_numpy(positions), attend, range(depth), visitors=visitors)

    @property
    def nbytes(self) -> int:
        kept = (
            t for part in self.past for held in (part.keys, part.values, part.unrotated_keys) for t in held.values()
        )
        return sum(tensor.nbytes for tensor in (*kept, *self.states.values()))

    def keys(self, layer: int) -> Float[Tensor, "query key width"]:
        """Each prompt's keys before rotary embedding, left-padded with zeros."""
        keys = torch.cat([segment.unrotated_keys[layer] for segment in self.past])
        places, real = (each.to(keys.device) for each in self._places())
        return keys[places].where(real[:, :, None], 0)

    def last_tokens(self, edits: Sequence[int]) -> Lanes:
        """A one-token lane for every query under each of the edits."""
        query = np.repeat(np.arange(len(self.last_token)), len(edits))
        edit = np.tile(edits, len(self.last_token))
        return Lanes(query, edit, np.arange(len(query)), np.zeros_like(query), self.last_token[query])

    def continued(self, query: np.ndarray, edit: np.ndarray, answers: Sequence[Sequence[int]]) -> Lanes:
        """A lane for each (query, edit, answer): the last prompt token, then the answer's tokens."""
        lane = np.repeat(np.arange(len(query)), [1 + len(answer) for answer in answers])
        step = np.concatenate([np.arange(1 + len(answer)) for answer in answers])
        tokens = [t for q, answer in zip(query, answers, strict=True) for t in (self.last_token[q], *answer)]
        return Lanes(query[lane], edit[lane], lane, step, np.array(tokens))

    def run(
        self,
        lanes: Lanes,
        edits: Edits,
        *,
        history: list[Segment] | None = None,
        visitors: Sequence[tuple[Site, Visitor]] = (),
    ) -> Float[Tensor, "token width"]:
        """The last layer's output. `history` holds these lanes' earlier steps, and this one is appended to it."""
        fork = self.last_position[lanes.query]
        tree = Tree(lanes.query, lanes.lane, fork + lanes.step, fork)
        past = self.past + (history or [])
        attention = TreeAttention(tree, past, window=self.blocks.anatomy.window, keep=history is not None)
        start, hidden = 0, None
        if history is None and not lanes.step.any():
            start = min(first_layer(edits[index], self.depth) for index in np.unique(lanes.edit))
            hidden = self.states[Site("resid_pre", start)][torch.from_numpy(lanes.query)]
        embeddings = self.blocks.embed(torch.from_numpy(lanes.token).long())
        editors, routed = self._editors(lanes, edits)
        attend = RoutedAttention(attention, routed)
        hooks = [*editors, *attend.visitors(), *visitors]
        positions = torch.from_numpy(tree.position)
        output = self.blocks.run(embeddings, positions, attend, range(start, self.depth), visitors=hooks, hidden=hidden)
        if history is not None:
            history.append(attention.segment)
        return output

    def _editors(self, lanes: Lanes, edits: Edits) -> tuple[list[tuple[Site, Visitor]], list[Routed]]:
        routed = []
        changes: Mapping[Site, list[tuple[Edit, Tensor, Tensor]]] = defaultdict(list)
        running = [(index, part) for index in np.unique(lanes.edit) if (whole := edits[index]) for part in parts(whole)]
        for index, edit in running:
            selected = torch.from_numpy(lanes.edit == index) & select_by_offset(
                str(edit.at), torch.from_numpy(lanes.step - 1)
            )
            if len(rows := selected.nonzero()[:, 0]):
                queries = torch.from_numpy(lanes.query)[rows]
                state = self.states[edit.reads][queries] if edit.reads else None
                values = dict(values_for(edit, self.first + queries, state))
                if routes(edit):
                    routed.append(Routed(edit, rows, values))
                    continue
                for site, value in values.items():
                    changes[site].append((edit, rows, value))

        def write(site: Site, activation: Tensor) -> Tensor:
            edited = activation[0].clone()
            for edit, rows, value in changes[site]:
                edited[rows] = edit.combine(edited[rows], value)
            return edited[None]

        return [(site, partial(write, site)) for site in changes], routed
