"""Everything about a diagnosis that can be settled, and refused, before the model's weights are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from interv.engine.trace import counterfactual_demos
from interv.errors import IntervError
from interv.hooks.layouts import find_layouts
from interv.tasks.example import Example
from interv.tasks.format import PromptFormat
from interv.tasks.prompts import Prompter, default_template
from interv.tasks.splits import NAMES, Splits, checked_splits, split
from interv.tasks.task import Task
from interv.theory.settings import Settings

MOST_OPTIONS = 100


@dataclass(frozen=True)
class Episode:
    """One draw of demonstrations and queries from a task, with the prompts that show them."""

    task: str
    settings: Settings
    splits: Splits
    counterfactuals: list[list[Example]]
    prompter: Prompter


def plan_episode(
    config: Any, processor: Any, task: Task | Splits, settings: Settings, demos: Sequence[Example] | None = None
) -> Episode:
    if find_layouts(config)[0].final_norm is None:
        raise IntervError(f"A {config.model_type} model is an encoder and gives no answers. Use a causal model.")
    if isinstance(task, Splits):
        if demos is not None:
            raise IntervError("Ready splits bring their own demonstrations. Leave out demos=, or pass a task.")
        splits = checked_splits(task)
        task = Task([*splits.demos, *splits.queries], name=getattr(task, "name", "task"))
        settings = replace(settings, queries=max(len(getattr(splits, name)) for name in NAMES))
    else:
        splits = split(task, shots=settings.shots, queries=settings.queries, seed=settings.seed, demos=demos)
    examples = [*splits.demos, *splits.queries]
    listed = any(example.options for example in examples)
    if listed and settings.scoring not in (None, "options"):
        raise IntervError(
            f"The task lists options, so scoring={settings.scoring!r} does not apply. Remove one or other."
        )
    scoring = "options" if listed else settings.scoring or "exact"
    format = PromptFormat(
        template=default_template(config) if settings.template is None else settings.template,
        image_size=settings.image_size,
        tiling=settings.tiling,
        options=shared_options(task, splits.queries, listed) if scoring == "options" else (),
    ).suited_to(examples)
    prompter = Prompter(config, processor, format)
    answers = [prompter.answer_ids(query, text, ended=True) for query in splits.queries for text in query.accepted]
    longest = max(map(len, answers))
    prompter.format = replace(format, max_new_tokens=max(format.max_new_tokens, 2 * longest))
    swapped = counterfactual_demos(prompter, splits.demos, settings.counterfactuals, settings.seed)
    widest = max(prompter.prompts(splits.demos, splits.queries, room=longest), key=lambda prompt: len(prompt.ids))
    for each in swapped:
        prompter.prompts(each, [widest.query])
    settled = replace(settings, shots=len(splits.demos), scoring=scoring, template=format.template)
    return Episode(task.name, settled, splits, swapped, prompter)


def shared_options(task: Task, queries: list[Example], listed: bool) -> tuple[str, ...]:
    """The options that all queries share, which a saved edit can then offer for new ones."""
    if listed:
        if without := [query for query in queries if not query.options]:
            raise IntervError(f"{without[0].where} lists no options, and other examples do. Give them to all or none.")
        return queries[0].options if len({frozenset(query.options) for query in queries}) == 1 else ()
    outputs = tuple(sorted({example.output for example in task}))
    if len(outputs) > MOST_OPTIONS:
        raise IntervError(
            f"The task has {len(outputs)} distinct outputs, and scoring among options takes at most {MOST_OPTIONS}. "
            "List each example's own options in an 'options' column, or score by exact match."
        )
    return outputs
