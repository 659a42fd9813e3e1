"""Whether a whole answer is right."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from interv.tasks.example import Example

_IN_NUMBER = re.compile(r"((?<!\w)-(?=\d)|(?<=\d)[-./:](?=\d))")


@dataclass(frozen=True)
class Metric:
    """Equality with an accepted answer, after a `fold` under which a text's beginning stays a beginning."""

    description: str
    fold: Callable[[str], str]

    def correct(self, prediction: str, example: Example) -> bool:
        return any(self._key(prediction) == self._key(answer) for answer in example.accepted)

    def reachable(self, beginning: str, example: Example, stop: str) -> bool:
        """False only if no continuation of `beginning` can be correct, so that generation may give up on it."""
        so_far = self._squeezed(beginning.rstrip("\ufffd"))  # a token may end inside a character
        return any(self._squeezed(answer + stop).startswith(so_far) for answer in example.accepted)

    def _key(self, text: str) -> str:
        text = unicodedata.normalize("NFD", text)
        # An answer that is all punctuation must not equal every other such answer.
        return self.fold(text).strip() or text.strip()

    def _squeezed(self, text: str) -> str:
        folded = self.fold(unicodedata.normalize("NFD", text))
        # Accents are left out because a later one may be sorted in front of an earlier one.
        return "".join(c for c in folded if not c.isspace() and not unicodedata.combining(c))


def _loosen(text: str) -> str:
    """Without case and punctuation, except that -5 is not 5 and 1.5 is not 15."""
    parts = _IN_NUMBER.split(text.casefold())
    parts[::2] = ["".join(c for c in part if not unicodedata.category(c).startswith("P")) for part in parts[::2]]
    return "".join(parts)


EXACT = Metric("exact match of the whole generated answer", str)
METRICS = {
    "exact": EXACT,
    "loose": Metric("match of the whole generated answer, ignoring case and punctuation", _loosen),
    "options": Metric("the likeliest of the listed options, which gives the zero-shot model the label set", str),
}
