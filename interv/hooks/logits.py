"""Attention logits of chosen tokens, on a model that keeps its own attention kernel.

A tapped layer still runs that kernel for every token. Only the rows that are asked for are computed again by hand, so
their memory is linear in the number of keys, and only edited rows replace the kernel's output.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.passes import replaced

Logits = Float[Tensor, "batch row head key"]


@dataclass(frozen=True)
class Rows:
    """Which of a pass's tokens some logits belong to. Keys are all of the pass's columns, cached ones first."""

    tokens: Int[Tensor, "batch row"]
    visible: Bool[Tensor, "batch row key"]
    queries: Float[Tensor, "batch row head dim"]  # after rotary embedding


def attention_logits(
    query: Float[Tensor, "batch head row dim"],
    key: Float[Tensor, "batch key_head key dim"],
    scale: float | None,
    softcap: float | None = None,
) -> Logits:
    """After scale and soft-cap and before the mask, in float32 or better."""
    precise = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        grouped = query.to(precise).unflatten(1, (key.shape[1], -1))
        logits = einsum(grouped, key.to(precise), "b h g row dim, b h key dim -> b row h g key").flatten(2, 3)
    logits = logits * (query.shape[-1] ** -0.5 if scale is None else scale)
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def weighted_values(
    weights: Logits, value: Float[Tensor, "batch key_head key dim"]
) -> Float[Tensor, "batch row head dim"]:
    grouped = weights.unflatten(2, (value.shape[1], -1))
    return einsum(grouped, value, "b row h g key, b h key dim -> b row h g dim").flatten(2, 3)


class Call:
    """One call of a layer's attention, after its kernel has run."""

    def __init__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]):
        self.query, self.key, self.value, self.mask, self.options = query, key, value, mask, options
        self.causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        self.output, self.weights = module.config.interv_kernel(module, query, key, value, mask, **options)

    def revise(self, wanted: Tensor, written: Tensor, columns: int, visit: Callable[[Logits, Rows], Logits]) -> None:
        """Show `visit` the logits of the `wanted` tokens, and redo attention for the `written` ones."""
        wanted, written = wanted.to(self.query.device), written.to(self.query.device)
        tokens = wanted.int().argsort(dim=1, descending=True, stable=True)[:, : int(wanted.sum(dim=1).max())]
        # A static cache holds unused places after the keys, and a sliding one has dropped keys before them.
        held = min(columns, self.key.shape[2])
        dropped = columns - held
        query = self.query.take_along_dim(tokens[:, None, :, None], dim=2)
        logits = attention_logits(
            query, self.key[:, :, :held], self.options.get("scaling"), self.options.get("softcap")
        )
        visible, bias = self._mask(tokens, held)
        rows = Rows(tokens, nn.functional.pad(visible.any(dim=2), (dropped, 0)), query.transpose(1, 2))
        logits = visit(nn.functional.pad(logits, (dropped, 0)), rows)[..., dropped:]
        if not written.any():
            return
        # However far an edit lowers the visible keys, masked ones stay below them. Padding rows see none.
        logits = (logits + bias).clamp(min=torch.finfo(logits.dtype).min)
        weights = logits.masked_fill(~visible & visible.any(dim=-1, keepdim=True), -torch.inf).softmax(dim=-1)
        weights = nn.functional.dropout(weights.to(self.value.dtype), self.options.get("dropout", 0.0))
        self.output = _with_rows(self.output, weighted_values(weights, self.value[:, :, :held]), tokens, written)
        if self.weights is not None:  # eager attention reports them
            weights = nn.functional.pad(weights, (0, self.weights.shape[-1] - held))
            self.weights = _with_rows(self.weights.transpose(1, 2), weights, tokens, written).transpose(1, 2)

    def _mask(self, tokens: Tensor, held: int) -> tuple[Tensor, Tensor | float]:
        """Which keys each row sees, [batch, row, head or 1, key], and what the mask adds to their logits."""
        if self.mask is None:
            newest = tokens + held - self.query.shape[2] if self.causal else torch.full_like(tokens, held)
            return torch.arange(held, device=tokens.device) <= newest[:, :, None, None], 0.0
        mask = self.mask[..., :held].expand(len(tokens), -1, self.query.shape[2], -1)
        mask = rearrange(mask.take_along_dim(tokens[:, None, :, None], dim=2), "b head row key -> b row head key")
        return (mask, 0.0) if mask.dtype == torch.bool else (mask > torch.finfo(mask.dtype).min / 2, mask)


def _with_rows(whole: Tensor, rows: Tensor, tokens: Tensor, written: Tensor) -> Tensor:
    replaced = whole.scatter(1, tokens[:, :, None, None].expand_as(rows), rows.to(whole.dtype))
    return torch.where(written[:, :, None, None], replaced, whole)


def _tapped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    call = Call(module, query, key, value, mask, options)
    module.config.interv_on_call(call)
    return call.output, call.weights


AttentionInterface.register("interv_logits", _tapped_attention)


@contextmanager
def tap(anatomy: Anatomy, layer: int, on_call: Callable[[Call], None]) -> Iterator[None]:
    """Pass each call of one layer's attention through `on_call`."""
    module: Any = anatomy.blocks[layer].get_submodule(anatomy.layout.attention)
    if (kernel := module.config._attn_implementation) not in ("sdpa", "eager"):
        raise IntervError(
            f"Attention logits cannot be read under {kernel}, whose masks are not tensors. "
            'Call model.set_attn_implementation("sdpa") first.'
        )
    config = copy.copy(module.config)
    eager = sys.modules[type(module).forward.__module__].eager_attention_forward  # each architecture has its own
    config.interv_kernel, config.interv_on_call = AttentionInterface().get(kernel, eager), on_call
    config._attn_implementation_internal = "interv_logits"  # the public setter would also change shared sub-configs
    with replaced(module, "config", config):
        yield
