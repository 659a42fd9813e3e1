"""How a comparison writes its prompts and marks its answers. All of it is settled before any retriever is built."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.format import PromptFormat
from interv.tasks.images import content_key, open_image
from interv.tasks.prompts import Prompter
from interv.tasks.scores import SCORES
from interv.tasks.splits import group_key
from interv.tasks.task import Task
from interv.theory.episode import shared_options

MOST_NEW_TOKENS = 300
_LONGEST = 100  # outputs, by their characters, among which the one with the most tokens is sought


def without_queries(pool: Sequence[Example], queries: Sequence[Example]) -> np.ndarray:
    """The rows that are not a query in another case, spacing or file.

    CoRA reads the pool's outputs, so leaving a query's copy out of the search alone would still leak its answer.
    """

    def text(example: Example) -> Hashable:
        return group_key(replace(example, image=None))

    def whole(example: Example) -> Hashable:
        return text(example), example.image and content_key(replace(example, image=open_image(example)))

    texts, asked = set(map(text, queries)), set(map(whole, queries))
    if not len(kept := np.flatnonzero([text(each) not in texts or whole(each) not in asked for each in pool])):
        raise IntervError("Every example of the pool is also a query. Split them, so that answers are not copied.")
    return kept


def settle_metric(metric: str | None, queries: Sequence[Example]) -> str:
    listed = any(query.options for query in queries)
    if (metric := metric or ("accuracy" if listed else "exact")) not in SCORES:
        raise IntervError(f"Unknown metric {metric!r}. Use one of: {', '.join(SCORES)}.")
    if listed and metric != "accuracy":
        raise IntervError(f"The queries list options, so the metric {metric!r} does not apply. Use accuracy.")
    SCORES[metric].of([query.output for query in queries], queries)  # raises if they lack what it needs
    return metric


def settle_prompter(
    config: Any,
    processor: Any,
    format: PromptFormat,
    pool: Sequence[Example],
    queries: Sequence[Example],
    *,
    metric: str,
    max_new_tokens: int | None,
) -> Prompter:
    """Answers may be a quarter longer than the pool's longest. The queries' own right answers play no part in that."""
    texts = {example.output for example in pool}
    if metric == "accuracy":
        options = shared_options(Task(pool), list(queries), listed=any(query.options for query in queries))
        for query in queries:
            if query.output not in (query.options or options):
                source = "its options" if query.options else "the pool's outputs"
                raise IntervError(f"{query.where}: the output {query.output!r} is not among {source}. Add it there.")
        format, texts = replace(format, options=options), {text for each in queries for text in each.options or options}
    prompter = Prompter(config, processor, format.suited_to([*pool, *queries]))
    prompter.check([*pool, *queries])
    long = sorted(texts, key=lambda text: (len(text), text))[-_LONGEST:]
    longest = max(len(prompter.answer_ids(queries[0], text, ended=True)) for text in long)
    allowed = min(MOST_NEW_TOKENS, max(format.max_new_tokens, longest * 5 // 4))
    prompter.format = replace(prompter.format, max_new_tokens=allowed if max_new_tokens is None else max_new_tokens)
    return prompter
