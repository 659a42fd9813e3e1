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


def counts_from_prompt_end(at: Selector) -> bool:
    """Whether the selector picks a prompt's tokens by their distance from its end."""
    if isinstance(at, str):
        return at in ("last", "answer")
    return not isinstance(at, Tensor) and bool((torch.tensor(at) < 0).any())


def per_row(values: Tensor, rows: int, prompts: int, what: str) -> Tensor:
    """Repeat per-prompt values as `generate` repeats prompts for beams and samples. One value serves every prompt."""
    if len(values) not in (1, prompts):
        raise IntervError(f"The batch has {prompts} rows, but {what} has {len(values)}. Give one for each row.")
    return values.repeat_interleave(rows // len(values), dim=0)


@dataclass(frozen=True)
class Tokens:
    """Every column that a forward pass can see: `past` cached ones, then those that it computes."""

    real: Bool[Tensor, "batch column"]
    image: Bool[Tensor, "batch column"]
    prompt_lengths: Int[Tensor, " batch"]
    past: int
    growing: bool  # later passes may add columns
    prompts: int  # rows, before `generate` repeated them
    width: int  # columns of the user's input

    def select(self, at: Selector) -> Bool[Tensor, "batch column"]:
        if isinstance(at, Tensor):
            return self.real & self._mask(at)
        if isinstance(at, str):
            beyond = self.real.cumsum(dim=1) - 1 - self.prompt_lengths[:, None]  # -1 at the last prompt token
            return self.real & (self.image & (beyond < 0) if at == "image" else select_by_offset(at, beyond))
        return self._matches(at).any(dim=2)

    def slots(self, at: Selector) -> Int[Tensor, "batch column"]:
        """Each selected column's place on the token axis of a record or a value.

        "all" keeps the columns, positions keep the order that they were given in, and the rest close ranks.
        """
        if isinstance(at, str | Tensor):
            whole = isinstance(at, str) and at == "all"
            return (torch.ones_like(self.real) if whole else self.select(at)).cumsum(dim=1) - 1
        matches = self._matches(at)
        if (matches.sum(dim=2) > 1).any():
            raise IntervError(f"at={at} names one token twice in some row. Give positions that differ.")
        return matches.int().argmax(dim=2)

    def slot_count(self, at: Selector) -> int | None:
        """The length of that token axis, or None if later passes may add to it."""
        if not isinstance(at, str | Tensor):
            return torch.tensor(at).numel()
        if isinstance(at, Tensor):
            settled = self.real.shape[1] >= at.shape[1]
        else:
            settled = at in ("last", "prompt", "image") and self.real.shape[1] >= self.width
        return int(self.slots(at).max()) + 1 if settled or not self.growing else None

    def _matches(self, at: int | Sequence[int]) -> Bool[Tensor, "batch column position"]:
        position = self.real.cumsum(dim=1) - 1
        wanted = torch.tensor(at, device=position.device).reshape(1, -1)
        wanted = torch.where(wanted < 0, wanted + self.prompt_lengths[:, None], wanted)
        if (wanted < 0).any():
            shortest = int(self.prompt_lengths.min())
            raise IntervError(f"at={at} is out of range: the shortest prompt has {shortest} real tokens.")
        lengths = self.real.sum(dim=1, keepdim=True)
        if not self.growing and (wanted >= lengths).any():
            raise IntervError(f"at={at} is out of range: the shortest row has {int(lengths.min())} real tokens.")
        return self.real[:, :, None] & (position[:, :, None] == wanted[:, None, :])

    def _mask(self, mask: Tensor) -> Tensor:
        rows, columns = self.real.shape
        if mask.shape[1] < self.width or (mask.shape[1] > self.width and not self.growing):
            raise IntervError(f"The mask has {mask.shape[1]} columns and the input has {self.width}. Make them equal.")
        mask = per_row(mask.to(self.real.device), rows, self.prompts, "the mask")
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
