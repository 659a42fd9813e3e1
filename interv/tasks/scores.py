"""Benchmarks' metrics, each of which gives every query a score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from interv.tasks.cider import cider
from interv.tasks.example import Example
from interv.tasks.metrics import EXACT, METRICS, Metric
from interv.tasks.vqa import ARTICLES, vqa_accuracy


@dataclass(frozen=True)
class Score:
    description: str
    of: Callable[[Sequence[str], Sequence[Example]], list[float]]
    match: Metric | None = None  # if it is one that can give up on an answer part-way


def _each(mark: Callable[[str, Example], float]) -> Callable[[Sequence[str], Sequence[Example]], list[float]]:
    return lambda predictions, examples: [float(mark(*pair)) for pair in zip(predictions, examples, strict=True)]


def _same_words(prediction: str, example: Example) -> bool:
    def words(text: str) -> list[str]:
        return [word for word in METRICS["loose"].fold(text).split() if word not in ARTICLES] or text.lower().split()

    return words(prediction) in map(words, example.accepted)


def _cider(predictions: Sequence[str], examples: Sequence[Example]) -> list[float]:
    return cider(predictions, [each.answers if each.output in each.answers else each.accepted for each in examples])


SCORES = {
    "accuracy": Score("accuracy of the likeliest option", _each(EXACT.correct), EXACT),
    "exact": Score(EXACT.description, _each(EXACT.correct), EXACT),
    "loose": Score(METRICS["loose"].description, _each(METRICS["loose"].correct), METRICS["loose"]),
    "words": Score("match of the whole generated answer, ignoring case, punctuation and articles", _each(_same_words)),
    "vqa": Score("VQA accuracy", _each(vqa_accuracy)),
    "cider": Score("CIDEr-D", _cider),
}
