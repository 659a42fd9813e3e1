"""What a CoRA index is asked to be."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interv.errors import IntervError
from retrieval.retriever import whole

METHODS = ("default", "paper")
RANGES = ("lower", "middle", "upper")
LAYER_RULES = ("cka", "final", *RANGES)


@dataclass(frozen=True)
class Variant:
    """Where CoRA-M puts the images, and how it reads the outputs."""

    searched: bool  # the image is among the features that are searched
    conditions: bool  # and among those that condition them
    layerwise: bool = False  # outputs are read at the chosen layers, and not at the last
    shuffled: bool = False


TEXT_ONLY = "text-only"
VARIANTS = {
    "full": Variant(searched=True, conditions=True),
    "input-only": Variant(searched=True, conditions=False),
    "target-only": Variant(searched=False, conditions=True),
    "layerwise-target": Variant(searched=True, conditions=True, layerwise=True),
    "shuffled-visual": Variant(searched=True, conditions=True, shuffled=True),
    TEXT_ONLY: Variant(searched=False, conditions=False, layerwise=True),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/retrieval.md describes each."""

    method: str = "default"
    rank: int = 256
    layers: str | int | Sequence[int] = "cka"
    layer_count: int = 3
    calibration: int = 1000
    ridge: float = 1e-6
    conditioning: bool = True
    variant: str | None = None
    truncate: bool = False
    approximate: bool = False
    energy: bool = False
    spill: bool = True
    chunk: int = 512

    def __post_init__(self) -> None:
        for name in ("rank", "layer_count", "calibration", "chunk"):
            object.__setattr__(self, name, whole(name, getattr(self, name)))
        for name in ("conditioning", "truncate", "approximate", "energy", "spill"):
            if not isinstance(value := getattr(self, name), bool):
                raise IntervError(f"{name} is true or false; got {value!r}.")
        if not isinstance(self.ridge, int | float) or not 0 <= self.ridge < math.inf:
            raise IntervError(f"ridge is a number from 0; got {self.ridge!r}.")
        if self.method not in METHODS:
            raise IntervError(f"Unknown method {self.method!r}. Use one of: {', '.join(METHODS)}.")
        if self.ridge != Settings.ridge and self.method != "paper" and not self.energy:
            raise IntervError('ridge is the paper\'s λ, and the default method picks its own. Add method="paper".')
        if self.variant not in (None, *VARIANTS):
            raise IntervError(f"Unknown variant {self.variant!r}. Use one of: {', '.join(VARIANTS)}.")
        if not isinstance(self.layers, str):
            given = self.layers if hasattr(self.layers, "__iter__") else [self.layers]
            object.__setattr__(self, "layers", sorted({whole("A layer", layer, least=0) for layer in given}))
        if not self.layers or (isinstance(self.layers, str) and self.layers not in LAYER_RULES):
            raise IntervError(f"layers is a list of numbers or one of {', '.join(LAYER_RULES)}; got {self.layers!r}.")


def read_value(text: str) -> Any:
    """A number, true or false, numbers with commas between them, or else the text itself."""
    try:
        values = json.loads(f"[{text.lower()}]")
    except ValueError:
        return text
    return values[0] if len(values) == 1 else values
