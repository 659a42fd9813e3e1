"""Token selectors. Each is a rule about logical tokens, so it means the same however the model is called."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from interv.errors import IntervError

NAMES = ("last", "answer", "generated", "prompt", "image", "all")

Selector = str | int | Sequence[int] | Tensor
"""A name, positions among a row's real tokens (negative ones count back from the prompt's end), or a mask."""


def checked_selector(at: Selector) -> Selector:
    if isinstance(at, str):
        if at not in NAMES:
            raise IntervError(f"Unknown token selector {at!r}. Use one of {', '.join(NAMES)}, positions or a mask.")
        return at
    try:
        values = torch.as_tensor(at)
    except (TypeError, ValueError, RuntimeError) as error:
        raise IntervError(f"at={at!r} is not a token selector. Use a name, positions or a mask.") from error
    if values.numel() == 0 or (values.dtype == torch.bool and not values.any()):
        raise IntervError("The token selector is empty. Select at least one token.")
    if values.dtype == torch.bool and values.ndim == 2:
        return values.cpu().clone()
    if values.dtype == torch.bool or values.is_floating_point() or values.ndim > 1:
        raise IntervError("at= takes whole-number positions, or a boolean mask of shape [batch, token].")
    return operator.index(values) if values.ndim == 0 else tuple(values.tolist())


def per_row(values: Tensor, rows: int, what: str) -> Tensor:
    """Repeat per-prompt values as `generate` repeats prompts for beams and samples."""
    if rows % len(values):
        raise IntervError(f"The batch has {rows} rows, but {what} has {len(values)}. Give one for each row.")
    return values.repeat_interleave(rows // len(values), dim=0)


@dataclass(frozen=True)
class Tokens:
    """Every column that a forward pass can see: `past` cached ones, then those that it computes."""

    real: Bool[Tensor, "batch column"]
    image: Bool[Tensor, "batch column"]
    prompt_lengths: Int[Tensor, " batch"]
    past: int
    growing: bool  # later passes may add columns

    def select(self, at: Selector) -> Bool[Tensor, "batch column"]:
        position = self.real.cumsum(dim=1) - 1
        beyond = position - self.prompt_lengths[:, None]  # -1 at the last prompt token
        if isinstance(at, Tensor):
            return self.real & self._mask(at)
        if isinstance(at, str):
            return self.real & (self.image & (beyond < 0) if at == "image" else select_by_offset(at, beyond))
        wanted = torch.tensor(at, device=position.device).reshape(1, -1)
        wanted = torch.where(wanted < 0, wanted + self.prompt_lengths[:, None], wanted)
        lengths = self.real.sum(dim=1, keepdim=True)
        if (wanted < 0).any() or (not self.growing and (wanted >= lengths).any()):
            raise IntervError(f"at={at} is out of range: the shortest row has {int(lengths.min())} real tokens.")
        return self.real & (position[:, :, None] == wanted[:, None, :]).any(dim=2)

    def _mask(self, mask: Tensor) -> Tensor:
        rows, columns = self.real.shape
        if not self.growing and mask.shape[1] != columns:
            raise IntervError(f"The mask has {mask.shape[1]} columns and the input has {columns}. Make them equal.")
        mask = per_row(mask.to(self.real.device), rows, "the mask")
        return torch.nn.functional.pad(mask, (0, columns - mask.shape[1]))


def select_by_offset(at: str, beyond: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    """Apply a named selector, given each token's position less its prompt's length."""
    match at:
        case "last":
            return beyond == -1
        case "answer":
            return beyond >= -1
        case "generated":
            return beyond >= 0
        case "prompt":
            return beyond < 0
    return torch.ones_like(beyond, dtype=torch.bool)
