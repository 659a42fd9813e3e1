"""What each token of a prompt is, for reading attention. Parts are found in the text, as tokens can span two."""

from collections.abc import Sequence
from os.path import commonprefix

import numpy as np

from interv.tasks.example import Example
from interv.tasks.prompts import Prompter

LABELS = ("padding", "start", "demonstration", "label", "image", "query")
_ANY = Example("", "x")


def key_labels(prompter: Prompter, demos: Sequence[Example], queries: Sequence[Example]) -> np.ndarray:
    """[query, key]: one of LABELS for each column of the left-padded prompts."""
    prompts = prompter.prompts(demos, queries)
    labels = np.full((len(prompts), max(len(prompt.ids) for prompt in prompts)), "padding", np.array(LABELS).dtype)
    answers = _answer_spans(prompter, demos)
    # A query's own text is what it has both alone and after a demonstration. A system prompt is not.
    before = demos or [_ANY]
    closed = _answer_spans(prompter, before)[-1][1] + len(prompter.closing)
    for row, prompt in zip(labels, prompts, strict=True):
        alone, later = (prompter.text(shown, prompt.query) for shown in ([], before))
        own = min(len(commonprefix([alone[::-1], later[::-1]])), len(later) - closed)  # noqa: RUF071
        starts, ends = prompter.offsets(demos, prompt.query).T
        real = row[len(row) - len(prompt.ids) :]
        real[:] = np.where(ends > len(later if demos else alone) - own, "query", "demonstration")
        real[ends <= len(alone) - own] = real[0] = "start"
        for start, end in answers:
            real[(ends > start) & (starts < end)] = "label"
        real[prompt.ids == prompter.image_token_id] = "image"
    return labels


def _answer_spans(prompter: Prompter, demos: Sequence[Example]) -> list[tuple[int, int]]:
    whole, spans = prompter.text(demos, _ANY), []
    for index, demo in enumerate(demos):
        asked = commonprefix([whole, prompter.text(demos[:index], demo)])  # noqa: RUF071
        start = whole.index(demo.output.strip(), len(asked))
        spans.append((start, start + len(demo.output.strip())))
    return spans
