"""Following a model's forward passes, so that hooks know which token each column is.

A hook on the base model reads each pass's mask and cache. A pass does not say where its prompt ended, so `generate`
is wrapped on the instance for as long as it is followed.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.tokens import per_row


@dataclass(eq=False)
class Generation:
    """One call of `generate`."""

    prompt_width: int
    prompt_mask: Tensor | None
    end_ids: list[int]  # a row that is fed one of these has finished
    beams: int
    speculative: bool
    image: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass. Its columns are `past` cached ones, then those that it computes."""

    real: Bool[Tensor, "batch column"]
    image: Bool[Tensor, "batch column"]
    past: int
    ids: Int[Tensor, "batch token"] | None
    generation: Generation | None


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute for a while, leaving no trace of it."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def follow(anatomy: Anatomy, on_pass: Callable[[Pass | None], None], check: Callable[[], None]) -> Iterator[None]:
    """Call `on_pass` with each pass as it starts and with None as it ends. `check` may refuse a call first."""
    generations: list[Generation | None] = [None]
    names = list(inspect.signature(type(anatomy.base).forward).parameters)[1:]

    def before(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        check()
        on_pass(_describe(anatomy, dict(zip(names, args, strict=False)) | kwargs, generations[-1]))

    with ExitStack() as stack:
        stack.enter_context(anatomy.base.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(anatomy.base.register_forward_hook(lambda *_: on_pass(None)))
        if original := getattr(anatomy.model, "generate", None):

            @functools.wraps(original)
            def generate(*args: Any, **kwargs: Any) -> Any:
                check()
                named = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
                generations.append(_generation(anatomy, named))
                try:
                    return original(*args, **kwargs)
                finally:
                    generations.pop()

            stack.enter_context(replaced(anatomy.model, "generate", generate))
        yield


def _first(arguments: dict[str, Any], *names: str) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def _generation(anatomy: Anatomy, arguments: dict[str, Any]) -> Generation:
    def option(name: str) -> Any:
        configs = (arguments.get("generation_config"), anatomy.model.generation_config)
        values = (arguments.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    if option("guidance_scale") not in (None, 1):
        raise IntervError("guidance_scale runs a second prompt whose tokens cannot be told apart. Generate without it.")
    prompt = _first(arguments, "attention_mask", "inputs_embeds", "inputs", "input_ids")
    ends = [option(name) for name in ("eos_token_id", "pad_token_id")]
    return Generation(
        prompt_width=1 if prompt is None else prompt.shape[1],  # with no prompt, generation starts from one token
        prompt_mask=arguments.get("attention_mask"),
        end_ids=[token for ids in ends if ids is not None for token in torch.as_tensor(ids).flatten().tolist()],
        beams=option("num_beams") or 1,
        speculative=any(map(option, ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"))),
    )


def _describe(anatomy: Anatomy, arguments: dict[str, Any], generation: Generation | None) -> Pass:
    checkpointed = (block.training and getattr(block, "gradient_checkpointing", False) for block in anatomy.blocks)
    if torch.is_grad_enabled() and any(checkpointed):
        raise IntervError(
            "Gradient checkpointing recomputes layers outside the pass that they belong to. "
            "Call model.gradient_checkpointing_disable() or model.eval() first."
        )
    ids, inputs = arguments.get("input_ids"), _first(arguments, "input_ids", "inputs_embeds")
    if inputs is None:
        raise IntervError("The model was called without input_ids or inputs_embeds.")
    cache = _first(arguments, "cache", "past_key_values")
    past = 0 if cache is None else int(cache.get_seq_length())
    rows, columns = len(inputs), past + inputs.shape[1]

    real = torch.ones(rows, columns, dtype=torch.bool, device=inputs.device)
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == real.shape:
        real = mask.to(real)
    elif mask is not None and generation is None:
        raise IntervError(
            f"Tokens cannot be located in this attention mask. Pass one of shape [batch, cached + new tokens], "
            f"which is [{rows}, {columns}] here."
        )
    elif generation and generation.prompt_mask is not None:  # static caches hand the model a 4D mask
        real[:, : generation.prompt_width] = per_row(generation.prompt_mask, rows, "the attention mask")[:, :columns]

    image = torch.zeros_like(real)
    if anatomy.image_token_id is not None and ids is not None:
        if generation and generation.image is not None:
            known = generation.image[:, :past]
            image[:, : known.shape[1]] = known
        image[:, past:] = ids == anatomy.image_token_id
        if generation:
            generation.image = image
    return Pass(real, image, past, ids, generation)
