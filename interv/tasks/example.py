"""One input with its answer."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from PIL.Image import Image

from interv.errors import IntervError

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, as when an emoji is cut in two


@dataclass(frozen=True)
class Example:
    """`answers` are accepted beside `output`. `options`, if given, are the only answers to choose from.

    `image` is a path, a PIL image, or a function that returns one whenever it is needed.
    """

    input: str
    output: str = ""
    image: Path | str | Image | Callable[[], Image] | None = None
    answers: tuple[str, ...] = field(default=(), kw_only=True)
    options: tuple[str, ...] = field(default=(), kw_only=True)
    source: str = field(default="", kw_only=True, compare=False, repr=False)  # file and row, for messages

    def __post_init__(self) -> None:
        for name in ("answers", "options"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        for text in (self.input, self.output, *self.answers, *self.options):
            if not isinstance(text, str):
                raise IntervError(f"An example holds text, not {text!r}. Convert it with str().")
            if not text.isascii() and (half := _SURROGATE.search(text)):
                raise IntervError(f"{self.where} has {half[0]!r}, which is half of a character. Complete or remove it.")
        if not (isinstance(self.image, Path | str | Image | None) or callable(self.image)):
            raise IntervError(f"An example's image is a path or a PIL image, not {type(self.image).__name__}.")

    @property
    def accepted(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.output, *self.answers)))

    @property
    def image_file(self) -> Path | None:
        return Path(self.image) if isinstance(self.image, str | Path) else None

    @property
    def image_handle(self) -> Hashable:
        """Equal for one file or one object, without reading it."""
        return self.image_file or id(self.image)

    @property
    def where(self) -> str:
        """How a message refers to this example."""
        return self.source or f"the example with input {self.input[:40]!r}"
