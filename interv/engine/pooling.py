"""Each text's mean state at some layers, from passes that stop at the deepest of them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interv.engine.batching import Budget
from interv.engine.kernels import fast_linear
from interv.heap import trim
from interv.hooks.anatomy import Anatomy
from interv.hooks.blocks import borrowed
from interv.hooks.sites import Site


class _Enough(Exception):
    """Ends a pass."""


def pooled(
    anatomy: Anatomy, ids: Sequence[Sequence[int]], layers: Sequence[int], *, pad: int
) -> Float[Tensor, "text layer width"]:
    """The blocks' outputs, averaged over each text's own tokens. It is one pass, with gradients if they are on."""
    width = anatomy.config.max_position_embeddings if anatomy.layout.padded else max(map(len, ids))
    tokens = torch.tensor([[*row, *[pad] * (width - len(row))] for row in ids], device=anatomy.device)
    real = (torch.arange(width) < torch.tensor(list(map(len, ids)))[:, None]).to(anatomy.device)
    found = {}

    def keep(layer: int, state: Tensor) -> None:
        own = real.to(state.device)[..., None]
        found[layer] = (state.float().where(own, 0).sum(dim=1) / own.sum(dim=1)).to(anatomy.device)
        if layer == max(layers):
            raise _Enough

    with ExitStack() as stack, suppress(_Enough):
        for layer in layers:
            stack.enter_context(anatomy.hook(Site("resid", layer), partial(keep, layer)))
        anatomy.stack(input_ids=tokens, attention_mask=None if anatomy.layout.padded else real.long())
    return torch.stack([found[layer] for layer in layers], dim=1)


def mean_states(
    anatomy: Anatomy, ids: Sequence[Sequence[int]], layers: Sequence[int], *, pad: int, budget: Budget
) -> Float[Tensor, "text layer width"]:
    """`pooled` for any number of texts, in batches of like length, in float32 on the CPU."""
    states = torch.empty(len(ids), len(layers), anatomy.hidden_size, dtype=torch.float32, device="cpu")
    order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
    fixed = anatomy.config.max_position_embeddings if anatomy.layout.padded else 0

    def work(part: slice) -> None:
        states[order[part]] = pooled(anatomy, [ids[row] for row in order[part]], layers, pad=pad).cpu()
        if anatomy.device.type == "cpu":
            trim()

    with borrowed(anatomy), fast_linear(anatomy.device, step=64):
        budget.each([fixed or len(ids[row]) for row in order], work)
    return states
