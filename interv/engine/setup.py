"""From the arguments of a public function to an engine."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from interv.engine.engine import Engine
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.edit import Edit
from interv.tasks.example import Example
from interv.tasks.format import PromptFormat
from interv.tasks.prompts import Prompter, default_template
from interv.tasks.task import as_examples


def require_queries(queries: Iterable[Example | str]) -> list[Example]:
    if not (examples := as_examples(queries, "queries")):
        raise IntervError("There are no queries. Give at least one.")
    return examples


def checked_demos(demos: Iterable[Example]) -> list[Example]:
    examples = as_examples(demos, "demos")
    for demo in examples:
        if not demo.output.strip():
            raise IntervError(f"{demo.where} is a demonstration without an output. Use iv.Example(input, output).")
    return examples


def open_engine(
    model: nn.Module,
    processor: Any,
    edits: Iterable[Edit | None] = (),
    *,
    fast: bool = True,
    batch_tokens: int | None = None,
    **overrides: Any,
) -> Engine:
    """Prompts follow the edits' stored format, or else the model's default. Overrides that are not None come first."""
    config = Anatomy(model).model.config
    given = {name: value for name, value in overrides.items() if value is not None}
    stored = [format for edit in edits if isinstance(format := getattr(edit, "format", None), PromptFormat)]
    formats = [replace(format, **given) for format in stored or [PromptFormat(template=default_template(config))]]
    if len({(format.template, format.image_size, format.tiling) for format in formats}) > 1:
        raise IntervError("These interventions were fitted on different prompts. Pass template= and image_size=.")
    return Engine(model, Prompter(config, processor, formats[0]), fast=fast, batch_tokens=batch_tokens)
