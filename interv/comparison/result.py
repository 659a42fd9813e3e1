"""What a comparison finds, and its files."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from interv.interventions.base import Intervention
from interv.methods.catalog import METHODS, OURS
from interv.report import folder
from interv.study.resampling import Estimate
from interv.study.table import NUMBER, PERCENT, WHOLE, Table, long_form
from interv.tasks.splits import Splits
from interv.theory.results import EXPLICIT, Cost, Outcome
from interv.theory.search import FAMILIES
from interv.theory.statistics import Interval

FORMAT_VERSION = 1
ZERO_SHOT, SELECTED = "zero_shot", "selected"
BASELINES = (ZERO_SHOT, EXPLICIT)
_WRITTEN = (folder.JSON, "table.md", "table.csv", "cost.svg")


@dataclass(frozen=True)
class Entry(Outcome):
    """One row, on the test split."""

    family: str
    difference: float  # in accuracy, less the selected edit's
    difference_interval: Interval
    benchmark: dict[str, Estimate]  # VQA accuracy or CIDEr-D, where the test examples suit them
    cost: Cost  # its seconds_per_query is a whole pass of the model
    predictions: list[str] = field(repr=False)
    intervention: Intervention | None = field(repr=False)


@dataclass(frozen=True, repr=False)
class Comparison:
    task: str
    baselines: dict[str, Entry]  # zero_shot and explicit
    methods: dict[str, Entry]  # the published ones, "tuned", our five families, and "selected"
    splits: Splits
    settings: dict[str, Any]

    @property
    def regret(self) -> float:
        """The accuracy that the selected edit gives up against the best on test, which no user could know."""
        return max(each.difference for each in self.methods.values())

    @cached_property
    def table(self) -> Table:
        def row(each: Entry) -> dict[str, Estimate]:
            cells = {
                "Accuracy": (each.accuracy.value, each.accuracy.interval),
                "Recovery": (each.recovery, each.recovery_interval),
                "Less selected": (
                    each.difference,
                    None if each is self.methods[SELECTED] else each.difference_interval,
                ),
                "Stored, kB": (each.cost.bytes / 1000, None),
                "Query, ms": (each.cost.seconds_per_query * 1000, None),
                "Fit, s": (each.cost.seconds_to_fit, None),
            }
            return {name: Estimate(*cell, 1) for name, cell in cells.items()} | each.benchmark

        columns = {"Accuracy": PERCENT, "Recovery": NUMBER, "Less selected": PERCENT}
        columns |= {name: NUMBER if "CIDEr" in name else PERCENT for name in self.methods[SELECTED].benchmark}
        columns |= dict.fromkeys(("Stored, kB", "Query, ms", "Fit, s"), WHOLE)
        note = (
            f"On {len(self.splits.test)} test queries, with 95% intervals; differences are paired. The selector picked "
            f"{self.methods[SELECTED].family}, and its regret is {100 * self.regret:.1f} points."
        )
        if any(len(each.accepted) > 1 for each in self.splits.test):
            note += " Accuracy and recovery count a match with any one of a query's answers as right."
        return Table(self.task, note, columns, {name: row(e) for name, e in (self.baselines | self.methods).items()})

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_markdown_(self) -> str:
        return repr(self)

    def plot(self, ax: Any = None) -> Any:
        """Cost against accuracy. Returns the matplotlib figure."""
        from interv.comparison.plot import plot_costs  # matplotlib is slow to import

        return plot_costs(self.baselines, self.methods, ax)

    def to_json(self) -> str:
        def row(each: Entry) -> dict[str, Any]:
            named = ("family", "recovery", "recovery_interval", "difference", "difference_interval", "predictions")
            scores: dict[str, Any] = {"accuracy": each.accuracy.value, "accuracy_interval": each.accuracy.interval}
            scores |= {"benchmark": {name: [one.value, one.interval] for name, one in each.benchmark.items()}}
            return scores | {name: getattr(each, name) for name in named} | {"cost": asdict(each.cost)}

        document = {
            "content": "interv.methods",
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "n": len(self.splits.test),
            "accuracy": {name: each.accuracy.value for name, each in self.baselines.items()},
            "baselines": {name: row(each) for name, each in self.baselines.items()},
            "methods": {name: row(each) for name, each in self.methods.items()},
            "regret": self.regret,
            "settings": self.settings,
            "test": [{"input": each.input, "output": each.output} for each in self.splits.test],
        }
        return json.dumps(document, indent=1, ensure_ascii=False)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, the table, the plot and each edit. A result that is there moves to `earlier/N`."""
        from interv.study.figures import as_svg

        texts = self.to_json(), f"{self}\n", long_form([self.table]), as_svg(self.plot())
        edits = [f"{name}.safetensors" for name in (*METHODS, *OURS, *FAMILIES, SELECTED)]
        with folder.replacing(directory, [*dict.fromkeys((*_WRITTEN, *folder.FILES, *edits))]) as staging:
            for name, text in zip(_WRITTEN, texts, strict=True):
                (staging / name).write_bytes(text.encode())
            for name, each in self.methods.items():
                if each.intervention is not None:
                    each.intervention.save(staging / f"{name}.safetensors")
