"""Each text's mean state at some layers, from passes that stop at the deepest of them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interv.engine.batching import Budget
from interv.engine.kernels import fast_linear
from interv.heap import trim
from interv.hooks.anatomy import Anatomy
from interv.hooks.blocks import borrowed
from interv.hooks.sites import Site


class _Enough(Exception):
    """Ends a pass."""


def mean_states(
    anatomy: Anatomy, ids: Sequence[Sequence[int]], layers: Sequence[int], *, pad: int, budget: Budget
) -> Float[Tensor, "text layer width"]:
    """The blocks' outputs, averaged over each text's own tokens, in float32 on the CPU."""
    states = torch.empty(len(ids), len(layers), anatomy.hidden_size, dtype=torch.float32, device="cpu")
    order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
    fixed = anatomy.config.max_position_embeddings if anatomy.layout.padded else 0

    def keep(rows: list[int], real: Bool[Tensor, "text token"], place: int, state: Tensor) -> None:
        real = real.to(state.device)[..., None]
        states[rows, place] = (state.float().where(real, 0).sum(dim=1) / real.sum(dim=1)).cpu()
        if layers[place] == max(layers):
            raise _Enough

    def work(part: slice) -> None:
        rows = order[part]
        width = fixed or len(ids[rows[0]])
        tokens = torch.tensor([[*ids[row], *[pad] * (width - len(ids[row]))] for row in rows], device=anatomy.device)
        real = (torch.arange(width) < torch.tensor([len(ids[row]) for row in rows])[:, None]).to(anatomy.device)
        with ExitStack() as stack, suppress(_Enough):
            for place, layer in enumerate(layers):
                stack.enter_context(anatomy.hook(Site("resid", layer), partial(keep, rows, real, place)))
            anatomy.stack(input_ids=tokens, attention_mask=None if fixed else real.long())
        if anatomy.device.type == "cpu":
            trim()

    with borrowed(anatomy), fast_linear(anatomy.device, step=64):
        budget.each([fixed or len(ids[row]) for row in order], work)
    return states
