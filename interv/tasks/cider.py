"""CIDEr-D (Vedantam et al., 2015). A regular expression stands in for the original's Java tokeniser."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from interv.errors import IntervError

_WORD = re.compile(r"\w+(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|\w+(?:-\w+|(?<=\d)[.,:]\d+)*")
_ORDERS = (1, 2, 3, 4)
_SIGMA = 6  # words, for the penalty on length

Gram = tuple[str, ...]


def _grams(words: list[str], order: int) -> list[Gram]:
    return [tuple(words[start : start + order]) for start in range(len(words) - order + 1)]


def cider(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each image's score, from 0 to 10. It depends on the others, whose references say which phrases are common."""
    if len(references) < 2:
        raise IntervError("CIDEr-D weighs words by how few images they describe, so it needs 2 queries or more.")
    captions = [[_WORD.findall(text.lower()) for text in texts] for texts in references]
    images = Counter(gram for each in captions for gram in {g for w in each for n in _ORDERS for g in _grams(w, n)})

    def weights(words: list[str], order: int) -> dict[Gram, float]:
        counts = Counter(_grams(words, order))
        return {gram: count * math.log(len(captions) / max(1, images[gram])) for gram, count in counts.items()}

    def similarity(words: list[str], reference: list[str], order: int) -> float:
        ours, theirs = weights(words, order), weights(reference, order)
        shared = sum(min(ours.get(gram, 0), weight) * weight for gram, weight in theirs.items())
        penalty = math.exp(-((len(words) - len(reference)) ** 2) / (2 * _SIGMA**2))
        return penalty * shared / (math.hypot(*ours.values()) * math.hypot(*theirs.values())) if shared else 0

    return [
        10 * fmean(similarity(words, reference, order) for reference in each for order in _ORDERS)
        for words, each in zip((_WORD.findall(text.lower()) for text in predictions), captions, strict=True)
    ]
