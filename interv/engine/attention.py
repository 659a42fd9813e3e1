"""Causal attention over a tree of tokens laid out in one flat row.

The trunk is a prefix that every query shares. Each query continues it. A *lane* (one edit, or one candidate answer)
branches from a query just before its last token. A token sees only its ancestors, so it computes what it would in a
prompt of its own, and nothing is padded or stored twice.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from interv.hooks.anatomy import Visitor
from interv.hooks.sites import Site

SHARED = -1  # the query of a prefix token, and the lane of a prompt token
_GATHER_COST = 24  # copying a key into a tile takes about as long as this many tokens attending to it


@dataclass(frozen=True)
class Tree:
    """Where tokens sit. Each field has one entry a token."""

    query: np.ndarray
    lane: np.ndarray
    position: np.ndarray
    fork: np.ndarray  # the position from which a lane's own tokens stand in for its query's

    @classmethod
    def join(cls, trees: list["Tree"]) -> "Tree":
        return cls(*(np.concatenate(parts) for parts in zip(*(vars(tree).values() for tree in trees), strict=True)))

    def take(self, index: Any) -> "Tree":
        return Tree(*(values[index] for values in vars(self).values()))


def sees(tokens: Tree, keys: Tree, window: int | None) -> np.ndarray:
    """Whether a token attends to a key. The two trees' fields broadcast against each other."""
    ancestor = (keys.lane == tokens.lane) | ((keys.lane == SHARED) & (keys.position < tokens.fork))
    visible = (keys.query == SHARED) | ((keys.query == tokens.query) & ancestor)
    visible &= keys.position <= tokens.position
    return visible & (keys.position > tokens.position - window) if window else visible


@dataclass(frozen=True)
class Segment:
    """The keys and values of one pass, by layer, each [head, token, dim]. Later passes only read them."""

    tree: Tree
    keys: dict[int, Tensor]
    values: dict[int, Tensor]
    unrotated_keys: dict[int, Tensor] = field(default_factory=dict)  # [token, width], at the layers that routing reads

    def key_recorders(self, layers: Iterable[int]) -> list[tuple[Site, Visitor]]:
        def keep(layer: int, activation: Tensor) -> None:
            self.unrotated_keys[layer] = activation[0].contiguous()

        return [(Site("k", layer), partial(keep, layer)) for layer in layers]


class TreeAttention:
    """Attention for one pass, whose tokens are sorted by query.

    Tokens are cut into equal tiles. A tile gathers the prefix and its own queries' keys, so the cost grows with the
    number of tokens and not with its square, and all tiles run in one fused call.
    """

    def __init__(self, tree: Tree, past: list[Segment], *, window: int | None, keep: bool) -> None:
        self.past, self.window, self.keep = past, window, keep
        self.segment = Segment(tree, {}, {})
        self.count = len(tree.query)
        one_chain = not past and tree.query[0] == tree.query[-1] and (tree.lane == SHARED).all()
        self.plan = None if one_chain and self.count <= (window or self.count) else self._plan(tree)

    def _plan(self, tree: Tree) -> tuple[Tensor, Tensor, Tensor]:
        keys = Tree.join([*(segment.tree for segment in self.past), tree])
        order = np.argsort(keys.query, kind="stable")
        owners = keys.query[order]
        trunk = int((owners == SHARED).sum())

        def tiling(size: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
            tiles = -(-self.count // size)
            size = -(-self.count // tiles)
            tokens = np.minimum(np.arange(tiles * size), self.count - 1).reshape(tiles, size)
            first = np.maximum(np.searchsorted(owners, tree.query[tokens[:, 0]]), trunk)
            counts = np.searchsorted(owners, tree.query[tokens[:, -1]], side="right") - first
            return tiles * (trunk + int(counts.max())) * (size + _GATHER_COST), tokens, first, counts

        sizes = [2**power for power in range(self.count.bit_length() + 1)]
        _, tokens, first, counts = min(map(tiling, sizes), key=lambda option: option[0])
        column = np.arange(trunk + counts.max())
        present = column < trunk + counts[:, None]
        index = order[np.where(present, np.where(column < trunk, column, column - trunk + first[:, None]), 0)]

        visible = sees(tree.take(tokens[:, :, None]), keys.take(index[:, None, :]), self.window) & present[:, None, :]
        return torch.from_numpy(tokens), torch.from_numpy(index), torch.from_numpy(visible)[:, None]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.keep:
            self.segment.keys[layer], self.segment.values[layer] = key, value.contiguous()
        if self.plan is None:
            output = scaled_dot_product_attention(
                query[None], key[None], value[None], is_causal=True, scale=scale, enable_gqa=len(key) != len(query)
            )
            return output[0].transpose(0, 1)
        tokens, index, mask = (part.to(query.device) for part in self.plan)
        groups = len(query) // len(key)
        if mask.dtype == torch.bool:
            # Heads that share a key are folded into the token axis: fused kernels take no mask with grouped keys.
            mask = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf).repeat(1, 1, groups, 1)
        self.plan = tokens, index, mask

        def tiled(parts: list[Tensor], index: Tensor) -> Tensor:
            whole = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            return whole.index_select(1, index.flatten()).unflatten(1, index.shape).transpose(0, 1)

        output = scaled_dot_product_attention(
            rearrange(
                tiled([query], tokens), "tile (head group) token dim -> tile head (group token) dim", group=groups
            ),
            tiled([*(segment.keys[layer] for segment in self.past), key], index),
            tiled([*(segment.values[layer] for segment in self.past), value], index),
            attn_mask=mask,
            scale=scale,
        )
        pattern = "tile head (group token) dim -> (tile token) (head group) dim"
        return rearrange(output, pattern, group=groups)[: self.count]
