"""What each token of a prompt is, for reading attention."""

from collections.abc import Sequence

import numpy as np

from interv.tasks.example import Example
from interv.tasks.prompts import Prompt, Prompter

LABELS = ("padding", "start", "demonstration", "label", "image", "query")
_ANY = Example("", "x")


def _shared_ending(one: Prompt, other: Prompt) -> int:
    """How many tokens the two prompts end with in common."""
    length = min(len(one.ids), len(other.ids))
    return int(np.append(one.ids[::-1][:length] != other.ids[::-1][:length], True).argmax())


def key_labels(prompter: Prompter, demos: Sequence[Example], queries: Sequence[Example]) -> np.ndarray:
    """[query, key]: one of LABELS for each column of the left-padded prompts."""
    prompts = prompter.prompts(demos, queries)
    labels = np.full((len(prompts), max(len(prompt.ids) for prompt in prompts)), "padding", np.array(LABELS).dtype)
    answers = [_answer_span(prompter, demos[:index], demo) for index, demo in enumerate(demos)]
    # A query's own tokens are those that it has both alone and after a demonstration. A system prompt's are not.
    later = prompts if demos else prompter.prompts([_ANY], queries)
    closed = (answers[-1] if demos else _answer_span(prompter, [], _ANY)).stop + len(prompter.closing_ids)
    for row, prompt, alone, other in zip(labels, prompts, prompter.prompts([], queries), later, strict=True):
        own = min(_shared_ending(alone, other), len(other.ids) - closed)
        real = row[len(row) - len(prompt.ids) :]
        real[:] = "demonstration"
        real[len(real) - own :] = "query"
        for answer in answers:
            real[answer] = "label"
        real[: max(1, len(alone.ids) - own)] = "start"
        real[prompt.ids == prompter.image_token_id] = "image"
    return labels


def _answer_span(prompter: Prompter, before: Sequence[Example], demo: Example) -> slice:
    start = len(prompter.prompts(before, [demo])[0].ids)
    return slice(start, start + len(prompter.answer_ids(demo, demo.output)))
