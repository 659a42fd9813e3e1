"""Whether a whole answer is right."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from interv.tasks.example import Example


@dataclass(frozen=True)
class Metric:
    """Equality with an accepted answer, after a `fold` that treats each character by itself."""

    description: str
    fold: Callable[[str], str]

    def correct(self, prediction: str, example: Example) -> bool:
        return any(self._key(prediction) == self._key(answer) for answer in example.accepted)

    def reachable(self, beginning: str, example: Example, stop: str) -> bool:
        """False only if no continuation of `beginning` can be correct, so that generation may give up on it."""
        so_far = self._squeezed(beginning.rstrip("\ufffd"))  # a token may end inside a character
        return any(self._squeezed(answer + stop).startswith(so_far) for answer in example.accepted)

    def _key(self, text: str) -> str:
        # An answer that is all punctuation must not equal every other such answer.
        return self.fold(text).strip() or text.strip()

    def _squeezed(self, text: str) -> str:
        return "".join(self.fold(text).split())


def _loosen(text: str) -> str:
    return "".join(c for c in text.casefold() if not unicodedata.category(c).startswith("P"))


EXACT = Metric("exact match of the whole generated answer", str)
METRICS = {
    "exact": EXACT,
    "loose": Metric("match of the whole generated answer, ignoring case and punctuation", _loosen),
    "options": Metric("the likeliest of the listed options, which gives the zero-shot model the label set", str),
}
