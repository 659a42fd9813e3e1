"""The selector's rule: which families the diagnostics admit, and what recovery they predict. Its numbers are data."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from interv.errors import IntervError
from interv.files import read_versioned, write_atomically
from interv.theory.results import Evidence
from interv.theory.search import FAMILIES

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("calibration.json")

GATE = ("reconstruction", "oracle_recovery")
REQUIRED = {  # the diagnostics that must reach their thresholds for a family to be a candidate
    "local_static": (*GATE, "sharedness"),
    "local_conditional": (*GATE, "predictor_r2"),
    "multi_static": (*GATE, "sharedness", "kappa"),
    "multi_conditional": (*GATE, "predictor_r2", "kappa"),
    "routing": (*GATE, "predictor_r2", "g_add"),
}


@dataclass(frozen=True)
class Scale:
    """A diagnostic over the calibration episodes."""

    low: float
    mean: float
    high: float

    def offset(self, value: float | None) -> float:
        """From the mean. A value counts only as far as the calibration reached, and a missing one not at all."""
        return 0 if value is None else min(max(value, self.low), self.high) - self.mean


@dataclass(frozen=True)
class Calibration:
    thresholds: dict[str, float | None]  # None where the diagnostic did not tell episodes apart
    scales: dict[str, Scale]
    means: dict[str, float]  # of recovery, by family
    slopes: dict[str, dict[str, float]]  # by family and diagnostic
    provenance: dict[str, Any] = field(repr=False)

    def candidates(self, evidence: Evidence) -> list[str]:
        def passes(name: str) -> bool:
            value, threshold = getattr(evidence, name), self.thresholds[name]
            return value is None or threshold is None or value >= threshold

        return [family for family, required in REQUIRED.items() if all(map(passes, required))]

    def predicted(self, evidence: Evidence) -> dict[str, float]:
        offsets = {name: scale.offset(getattr(evidence, name)) for name, scale in self.scales.items()}
        return {
            family: self.means[family] + sum(self.slopes[family][name] * offsets[name] for name in offsets)
            for family in FAMILIES
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        document = {"content": "interv.calibration", "format_version": FORMAT_VERSION} | asdict(self)
        write_atomically(path, (json.dumps(document, indent=1, ensure_ascii=False) + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> "Calibration":
        """By default, the one that ships with interv."""
        try:
            return cls.from_fields(read_versioned(path or SHIPPED, "calibration", FORMAT_VERSION))
        except (KeyError, TypeError, AttributeError) as error:
            raise IntervError(f"{path} is damaged ({error!r}). Run interv calibrate again.") from error

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Calibration":
        """Raises KeyError or TypeError now, rather than when the rule is applied after a long run."""

        def number(value: float) -> float:
            if not math.isfinite(value):
                raise TypeError(f"{value} is not a number")
            return value

        thresholds = {name: fields["thresholds"][name] for required in REQUIRED.values() for name in required}
        scales = {name: fields["scales"][name] for name in Evidence.__annotations__ if name in fields["scales"]}
        return cls(
            {name: None if value is None else number(value) for name, value in thresholds.items()},
            {name: Scale(**{end: number(value) for end, value in each.items()}) for name, each in scales.items()},
            {family: number(fields["means"][family]) for family in FAMILIES},
            {family: {name: number(fields["slopes"][family][name]) for name in scales} for family in FAMILIES},
            fields["provenance"],
        )
