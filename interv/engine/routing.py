"""Routing edits on lanes: the fused call runs for all tokens, and the routed ones are then redone by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from interv.engine.attention import Tree, TreeAttention, sees
from interv.hooks.anatomy import Visitor
from interv.hooks.edit import RoutingEdit
from interv.hooks.logits import attention_logits, weighted_values
from interv.hooks.sites import Site


@dataclass(frozen=True)
class Routed:
    """One edit, on lanes' copies of the last prompt token."""

    edit: RoutingEdit
    rows: Tensor
    coefficients: dict[Site, Tensor]


class RoutedAttention:
    def __init__(self, attention: TreeAttention, routed: Sequence[Routed]) -> None:
        self.attention, self.routed = attention, routed
        self.projections: dict[Site, Tensor] = {}

    def visitors(self) -> list[tuple[Site, Visitor]]:
        sites = {Site(kind, site.layer) for each in self.routed for site in each.edit.sites for kind in ("q", "k")}
        return [(site, partial(self.projections.__setitem__, site)) for site in sites]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        output, site, past = (
            self.attention(layer, query, key, value, scale),
            Site("attn_logits", layer),
            self.attention.past,
        )
        for each in self.routed:
            if site not in each.coefficients:
                continue
            rows, edit = each.rows.to(query.device), each.edit
            own, visible = (torch.from_numpy(mask).to(query.device) for mask in self._masks(each))
            keys = torch.cat([*(segment.keys[layer] for segment in past), key[:, rows]], dim=1)
            values = torch.cat([*(segment.values[layer] for segment in past), value[:, rows]], dim=1)
            queries, new_keys = (self.projections[Site(kind, layer)][0, rows] for kind in ("q", "k"))
            unrotated = torch.cat([*(segment.unrotated_keys[layer] for segment in past), new_keys])
            projected = edit.project_keys(site, unrotated[None])
            bias = edit.bias(site, each.coefficients[site], queries[:, None], projected, own)[:, 0]
            logits = attention_logits(query[None, :, rows], keys[None], scale)[0] + bias
            weights = logits.masked_fill(~visible[:, None], -torch.inf).softmax(dim=-1)
            output[rows] = weighted_values(weights[None].to(values.dtype), values[None])[0]
        return output

    def _masks(self, routed: Routed) -> tuple[np.ndarray, np.ndarray]:
        """By row and key: which get a bias, and which are attended to."""
        rows = self.attention.segment.tree.take(routed.rows.numpy())
        keys = Tree.join([*(segment.tree for segment in self.attention.past), rows])
        column = rows.take(np.s_[:, None])
        own = sees(column, keys, None) & (keys.position >= routed.edit.skip)
        return own, sees(column, keys, self.attention.window)
