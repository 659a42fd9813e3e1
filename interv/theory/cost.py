"""What an edit costs to apply, by measurement."""

import timeit
from functools import cache

import torch
from torch import Tensor

from interv.hooks.anatomy import Anatomy
from interv.hooks.edit import Edit, parts, routes
from interv.hooks.logits import attention_logits, weighted_values
from interv.hooks.sites import Site


def seconds_per_query(edit: Edit, anatomy: Anatomy, keys: int) -> float:
    """The edit's own arithmetic for one token, after a prompt of `keys` tokens."""
    own = torch.ones(1, keys, dtype=torch.bool, device=anatomy.device)

    @cache
    def state(site: Site, *tokens: int) -> Tensor:
        return torch.ones(1, *tokens, anatomy.width(site), device=anatomy.device)

    def by_head(kind: str, tokens: int) -> Tensor:
        return state(Site(kind, 0), tokens).unflatten(2, (anatomy.head_count(kind), -1)).transpose(1, 2)

    def apply() -> None:
        for part in parts(edit):
            for site, value in part.values(state(part.reads) if part.reads else None).items():
                if routes(part):
                    projected = part.project_keys(site, state(Site("k", site.layer), keys))
                    bias = part.bias(site, value, state(Site("q", site.layer), 1), projected, own)
                    key = by_head("k", keys)
                    weights = (attention_logits(by_head("q", 1), key, None) + bias).softmax(dim=-1)
                    weighted_values(weights.float(), key).cpu()  # the row's attention is computed a second time
                else:
                    part.combine(state(site), value).cpu()

    return min(timeit.repeat(apply, number=10, repeat=10)) / 10
