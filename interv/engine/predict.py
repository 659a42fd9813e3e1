"""Answering new queries."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from interv.engine.plain import model_inputs
from interv.engine.setup import checked_demos, open_engine, require_queries
from interv.hooks.edit import Edit, check_edit
from interv.tasks import keys
from interv.tasks.example import Example
from interv.tasks.task import as_examples


def predict(
    model: nn.Module,
    processor: Any,
    queries: Iterable[Example | str],
    *,
    intervention: Edit | None = None,
    demos: Iterable[Example] = (),
    template: str | None = None,
    image_size: int | None = None,
    tiling: bool | None = None,
    max_new_tokens: int | None = None,
    options: Sequence[str] | None = None,
    fast: bool = True,
    batch_tokens: int | None = None,
) -> list[str]:
    """The greedy answer to each query, or the likeliest of its options, in the intervention's stored prompt format."""
    asked, shown = as_examples(queries, "queries"), checked_demos(demos)
    format = {"template": template, "image_size": image_size, "tiling": tiling, "max_new_tokens": max_new_tokens}
    multiline = any("\n" in demo.output for demo in shown) or None
    engine = open_engine(
        model,
        processor,
        [intervention],
        fast=fast,
        batch_tokens=batch_tokens,
        options=options,
        multiline=multiline,
        **format,
    )
    if not (engine.prompter.format.options or any(query.options for query in asked)):
        engine.prompter.format.suited_to(shown)  # answers like the demonstrations' must not be cut short
    return engine.answer(engine.prompter.prompts(shown, asked, room=1), [intervention])[0] if asked else []


def prepare(
    model: nn.Module,
    processor: Any,
    queries: Iterable[Example | str],
    *,
    intervention: Edit | None = None,
    demos: Iterable[Example] = (),
    template: str | None = None,
    image_size: int | None = None,
    tiling: bool | None = None,
) -> dict[str, Tensor]:
    """A left-padded batch for your own `model.generate(**batch)`, in the intervention's stored prompt format."""
    engine = open_engine(model, processor, [intervention], template=template, image_size=image_size, tiling=tiling)
    if intervention is not None:
        check_edit(engine.anatomy, intervention)
    prompts = engine.prompter.prompts(checked_demos(demos), require_queries(queries))
    return model_inputs(engine.anatomy, engine.prompter, prompts)


def key_labels(
    model: nn.Module,
    processor: Any,
    queries: Iterable[Example | str],
    *,
    intervention: Edit | None = None,
    demos: Iterable[Example] = (),
    template: str | None = None,
    image_size: int | None = None,
    tiling: bool | None = None,
) -> np.ndarray:
    """What each column of `prepare`'s batch is: padding, start, demonstration, label, image or query."""
    engine = open_engine(model, processor, [intervention], template=template, image_size=image_size, tiling=tiling)
    return keys.key_labels(engine.prompter, checked_demos(demos), require_queries(queries))
