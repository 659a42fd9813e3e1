"""Names for the places in a transformer that can be read and edited."""

import operator
from dataclasses import dataclass

from interv.errors import IntervError

KINDS = ("resid_pre", "q", "k", "attn_logits", "heads", "attn", "mlp", "resid")  # in the order a block computes them
PER_HEAD = ("q", "k", "attn_logits", "heads")


@dataclass(frozen=True)
class Site:
    """One activation of the text stack. Layers and heads count from 0."""

    kind: str
    layer: int
    head: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise IntervError(f"Unknown site kind {self.kind!r}. Use one of: {', '.join(KINDS)}.")
        object.__setattr__(self, "layer", _index("layer", self.layer))
        if self.head is not None:
            object.__setattr__(self, "head", _index("head", self.head))
            if self.kind not in PER_HEAD:
                raise IntervError(f"{self.kind!r} has no heads. head= goes with: {', '.join(PER_HEAD)}.")

    @property
    def order(self) -> tuple[int, int]:
        """Sorts sites as a forward pass reaches them."""
        return self.layer, KINDS.index(self.kind)

    @property
    def has_keys(self) -> bool:
        """Whether its last axis runs over the tokens that are attended to, rather than over features."""
        return self.kind == "attn_logits"

    @property
    def axes(self) -> int:
        """Of one token's activation: [width], [key] or [head, key]."""
        return 2 if self.has_keys and self.head is None else 1

    @property
    def name(self) -> str:
        """`resid.21` or `heads.3.7`: the form used in files."""
        return f"{self.kind}.{self.layer}" + ("" if self.head is None else f".{self.head}")

    @classmethod
    def parse(cls, name: str) -> "Site":
        kind, *numbers = name.split(".")
        if len(numbers) not in (1, 2) or not all(number.isdecimal() for number in numbers):
            raise IntervError(f"{name!r} is not a site. Write kind.layer or kind.layer.head, such as resid.21.")
        return cls(kind, *map(int, numbers))

    def __repr__(self) -> str:
        return f'Site("{self.kind}", {self.layer}' + (")" if self.head is None else f", head={self.head})")


def _index(what: str, value: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 0:
        raise IntervError(f"A site's {what} is a whole number counted from 0, not {value!r}.")
    return operator.index(value)
