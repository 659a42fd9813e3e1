"""Following a model's forward passes, so that hooks know which token each column is.

A hook on the base model reads each pass's mask and cache. A pass does not say where its prompt ended, so `generate`
is wrapped on the instance for as long as it is followed. So are its stopping criteria, which alone know when a row
has finished.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from transformers import StoppingCriteriaList

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy


@dataclass(eq=False)
class Generation:
    """One call of `generate`."""

    prompts: int  # a pass has several rows for each, with beams or samples
    prompt_width: int
    prompt_mask: Tensor | None
    unmasked_padding: bool
    beams: int
    speculative: bool
    columns: int = 0  # of its latest pass
    image: Tensor | None = None
    finished: Bool[Tensor, " batch"] | None = None


class _WatchedCriteria(StoppingCriteriaList):
    """Notes the rows that have stopped."""

    generation: Generation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        done, before = super().__call__(*args, **kwargs), self.generation.finished
        self.generation.finished = done if before is None else before | done
        return done


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass. Its columns are `past` cached ones, then those that it computes."""

    real: Bool[Tensor, "batch column"]
    image: Bool[Tensor, "batch column"]
    past: int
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
def follow(
    anatomy: Anatomy, on_start: Callable[[Pass], None], on_end: Callable[[bool], None], check: Callable[[], None]
) -> Iterator[None]:
    """Report each pass as it starts, and whether it completed as it ends. `check` may refuse a call first."""
    running: list[Generation] = []

    def before(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        check()
        on_start(describe(anatomy, args, kwargs, running[0] if running else None))

    def after(_module: nn.Module, _args: Any, output: Any) -> None:
        on_end(output is not None)

    def generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        check()
        if running:
            raise IntervError(
                "generate was called from inside generate, so the prompt's end is unknown. "
                "Generate without token healing, and without the model as its own assistant."
            )
        named = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
        try:
            running.append(_generation(anatomy, named))
            return original(*args, **kwargs)
        finally:
            running.clear()

    def stopping_criteria(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        check()
        if not running:
            raise IntervError(
                "This generate was looked up before the with block, so the prompt's end is unknown. "
                "Write model.generate(...) inside the block."
            )
        criteria = original(*args, **kwargs)
        if running[0].beams > 1 or running[0].speculative:  # these judge candidates, not rows
            return criteria
        watched = _WatchedCriteria(criteria)
        watched.generation = running[0]
        return watched

    with ExitStack() as stack:
        stack.enter_context(anatomy.base.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(anatomy.base.register_forward_hook(after, always_call=True))
        if hasattr(anatomy.model, "generate"):
            for name, wrapper in (("generate", generate), ("_get_stopping_criteria", stopping_criteria)):
                original = getattr(anatomy.model, name)
                wrapped = functools.wraps(original)(functools.partial(wrapper, original))
                stack.enter_context(replaced(anatomy.model, name, wrapped))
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
    mask, ids, pad = arguments.get("attention_mask"), _first(arguments, "inputs", "input_ids"), option("pad_token_id")
    prompt = _first(arguments, "attention_mask", "inputs_embeds", "inputs", "input_ids")
    prompts, width = (1, 1) if prompt is None else prompt.shape[:2]  # with no prompt, generation starts from one token
    return Generation(
        prompts=prompts,
        prompt_width=width,
        prompt_mask=mask,
        unmasked_padding=mask is None and ids is not None and pad is not None and bool((ids == pad).any()),
        beams=option("num_beams") or 1,
        speculative=any(map(option, ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"))),
    )


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def describe(anatomy: Anatomy, args: tuple[Any, ...], kwargs: dict[str, Any], generation: Generation | None) -> Pass:
    """From the arguments of the base model."""
    arguments = dict(zip(_parameters(type(anatomy.base).forward), args, strict=False)) | kwargs
    checkpointed = (block.training and getattr(block, "gradient_checkpointing", False) for block in anatomy.blocks)
    if torch.is_grad_enabled() and any(checkpointed):
        raise IntervError(
            "Gradient checkpointing recomputes layers outside the pass that they belong to. "
            "Call model.gradient_checkpointing_disable() or model.eval() first."
        )
    ids, inputs = arguments.get("input_ids"), _first(arguments, "input_ids", "inputs_embeds")
    if inputs is None:
        raise IntervError("The model was called without input_ids or inputs_embeds.")
    if inputs.ndim != (3 if ids is None else 2):
        raise IntervError(f"The model's input has shape {list(inputs.shape)}. Give it a batch axis and a token axis.")
    cache = _first(arguments, "cache", "past_key_values")
    past = 0 if cache is None else int(cache.get_seq_length())
    rows, columns = len(inputs), past + inputs.shape[1]
    if generation:
        if columns <= generation.columns and not generation.speculative:
            raise IntervError(
                "The model was run on a second sequence during generate, and the two cannot be told apart. "
                "Give that logits processor or stopping criterion its own copy of the model."
            )
        generation.columns = columns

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
        prompt_mask = generation.prompt_mask.repeat_interleave(rows // generation.prompts, dim=0)
        real[:, : generation.prompt_width] = prompt_mask[:, :columns]
    elif generation and generation.unmasked_padding and mask is not None:
        raise IntervError("Padding cannot be located with this kind of cache. Pass attention_mask to generate.")

    image = torch.zeros_like(real)
    if anatomy.image_token_id is not None and ids is not None:
        if generation and generation.image is not None:
            known = generation.image[:, :past]
            image[:, : known.shape[1]] = known
        image[:, past:] = ids == anatomy.image_token_id
        if generation:
            generation.image = image
    return Pass(real, image, past, generation)
