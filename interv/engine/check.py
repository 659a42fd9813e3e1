"""Testing a layout, the hooks and the fast path on the user's own model."""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from interv.engine.batching import Budget
from interv.engine.features import ImageFeatures
from interv.engine.packed import Packed
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy, sites, transformer_in
from interv.hooks.blocks import UNPACKABLE, Blocks, borrowed
from interv.hooks.intervene import intervene
from interv.hooks.layouts import LAYOUTS, VISION_LAYOUTS
from interv.hooks.record import record
from interv.hooks.sites import KINDS, Site
from interv.interventions.static import Static
from interv.tasks.example import Example
from interv.tasks.prompts import Prompt

FAST = "The fast path equals whole prompts"
_LONG, _SHORT = 12, 7  # tokens


@dataclass(frozen=True, repr=False)
class Check:
    errors: dict[str, float]  # by test, as a share of the values' size
    tolerance: float
    inferred_from: str | None = None  # the family whose layout it was given

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for name, error in self.errors.items() if name != FAST)

    def __repr__(self) -> str:
        lines = [f"{'ok' if e <= self.tolerance else 'FAILED':6}  {name} ({e:.0e})" for name, e in self.errors.items()]
        lines += [f"Its layout is inferred from {self.inferred_from}'s."] * bool(self.inferred_from)
        lines += ["This model will take the plain path."] * (not self.errors.get(FAST, np.inf) <= self.tolerance)
        return "\n".join([*lines, "Passed." if self.passed else "Do not use interv's results on this model."])


def check(model: nn.Module) -> Check:
    """A family without a layout gets the first known one that passes. A fast path that fails is not used again."""
    config = transformer_in(model).config
    if (family := config.model_type) in (*LAYOUTS, *VISION_LAYOUTS):
        return _checked(Anatomy(model))
    for like, layout in [(like, layout) for like, layout in LAYOUTS.items() if layout.final_norm]:
        LAYOUTS[family], result = replace(layout, packable=False, window="sliding_window"), None
        try:
            result = _checked(Anatomy(model))
        except (AttributeError, IntervError, RuntimeError, TypeError):  # its parts are not there, or are not these
            continue
        finally:
            if result is None or not result.passed:
                del LAYOUTS[family]
        if result.passed:
            return replace(result, inferred_from=like)
    raise IntervError(f"No known layout passes the check on {family!r}. Describe its parts with iv.register_layout.")


def _error(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.float().cpu() - theirs.float().cpu()).norm() / theirs.float().norm().cpu())


def _checked(anatomy: Anatomy) -> Check:
    model, random = anatomy.model, torch.Generator().manual_seed(0)
    if anatomy.layout.final_norm is None or not model.can_generate():
        raise IntervError("The check needs a causal model with its language-model head, as iv.load_model returns it.")
    ids = torch.randint(10, min(200, anatomy.config.vocab_size), (2, _LONG), generator=random).to(anatomy.device)
    real = torch.ones_like(ids)
    real[1, :-_SHORT] = 0

    def logits(ids: Tensor, *edits: Static, real: Tensor | None = None, prompt: int | None = None) -> Tensor:
        real = torch.ones_like(ids) if real is None else real
        positions = (real.cumsum(dim=1) - 1).clamp(min=0)
        with intervene(model, *edits, prompt_lengths=prompt) if edits else nullcontext():
            return model(input_ids=ids, attention_mask=real, position_ids=positions, use_cache=False).logits.float()

    with borrowed(anatomy):
        every = sites(model, *(kind for kind in KINDS if kind != "attn_logits"))
        with record(model, [*every, *sites(model, "attn_logits")], at="all") as recording:
            plain = logits(ids[:1])
        states, layers = {site: recording[site].float().cpu() for site in every}, range(len(anatomy.blocks))
        branches = [states[Site("attn", n)] + states[Site("mlp", n)] for n in layers]
        gains = [states[Site("resid", n)] - states[Site("resid_pre", n)] for n in layers]
        last = recording[Site("resid", layers[-1])][0]
        site = Site("resid", layers[len(layers) // 2 - 1])
        edit = Static(
            {site: states[site][0, -1].std() * torch.randn(anatomy.hidden_size, generator=random)}, at="answer"
        )
        zeros = Static({each: torch.zeros(anatomy.width(each)) for each in every}, at="all")
        edited = logits(ids[:1], edit, prompt=_LONG - 1)
        with intervene(model, edit, prompt_lengths=_LONG - 1):
            cache = next(v for k, v in model(input_ids=ids[:1, :-1], use_cache=True).items() if k != "logits")
            stepped = model(input_ids=ids[:1, -1:], **{_cache_name(model): cache}).logits
        errors = {
            "The branches add up to each block's output": _error(torch.cat(branches), torch.cat(gains)),
            "A zero edit changes nothing": _error(logits(ids[:1], zeros), plain),
            "An edit changes the logits": float(torch.equal(edited, plain)),
            "A batch equals its rows alone": _error(
                logits(ids, edit, real=real)[1, -_SHORT:], logits(ids[1:, -_SHORT:], edit)[0]
            ),
            "A cache changes nothing": _error(stepped[0, -1], edited[0, -1]),
            "Our output head gives the model's logits": _error(Blocks(anatomy).logits(last), plain[0]),
        }
        tolerance = 1e-3 if model.dtype.itemsize >= 4 else 0.1
        UNPACKABLE.discard(anatomy.stack)
        if Blocks.supports(anatomy):
            errors[FAST] = _error(_packed(anatomy, ids.cpu().numpy(), edit), edited[0, -2:])
            if not errors[FAST] <= tolerance:
                UNPACKABLE.add(anatomy.stack)
    return Check(errors, tolerance)


def _cache_name(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def _packed(anatomy: Anatomy, ids: np.ndarray, edit: Static) -> Tensor:
    """The first row's last two logits, beside a row that shares its beginning."""
    rows = ids[0, :-1], np.append(ids[0, :3], ids[1, 3:_SHORT])
    blocks, budget = Blocks(anatomy), Budget(2 * _LONG)
    packed = Packed(blocks, budget, lambda _: None, ImageFeatures(blocks, None, budget, None))  # type: ignore[arg-type]
    prompts = [Prompt(row, (), Example("")) for row in rows]
    return packed.forced(prompts, edit, [[int(ids[0, -1]), 0], [0]], learning=False)[:2]
