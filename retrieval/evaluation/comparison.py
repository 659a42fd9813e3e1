"""What a comparison of retrievers finds, and its files."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from interv.errors import IntervError
from interv.files import read_versioned
from interv.report import folder
from interv.study.resampling import Estimate
from interv.study.table import WHOLE, Table, as_csv
from interv.tasks.scores import SCORES
from interv.theory.statistics import mean_interval

FORMAT_VERSION = 1
FILES = ("comparison.json", "comparison.md", "comparison.csv")


@dataclass(frozen=True)
class Trial:
    """One retriever with one k. The lists have an entry for each query."""

    retriever: str
    k: int
    scores: list[float] = field(repr=False)
    answers: list[str] | None = field(repr=False)
    demos: list[list[int]] = field(repr=False)  # positions in the pool, as they stood in the prompt


@dataclass(frozen=True, repr=False)
class Comparison:
    trials: list[Trial]  # those of the first retriever are the reference
    metric: str
    clusters: list[int]  # queries that share an image or, having none, an input
    settings: dict[str, Any]

    def trial(self, retriever: str, k: int | None = None) -> Trial:
        found = [each for each in self.trials if each.retriever == retriever and k in (None, each.k)]
        if len(found) != 1:
            known = "; ".join(f"{each.retriever!r}, {each.k}" for each in self.trials)
            raise IntervError(f"Name one trial by its retriever and k: {known}.")
        return found[0]

    def score(self, retriever: str, k: int | None = None, *, against: str | None = None) -> Estimate:
        """The mean over the queries or, `against` another retriever, the mean of the paired differences."""
        values = np.array(self.trial(retriever, k).scores)
        if against:
            values -= self.trial(against, k).scores
        reach = np.abs(values).max(initial=1)
        interval = mean_interval(values, self.clusters, (-reach if against else 0, reach))
        return Estimate(float(values.mean()), interval, len(values))

    @cached_property
    def table(self) -> Table:
        first, count = self.trials[0].retriever, len(self.clusters)

        def row(each: Trial) -> dict[str, Estimate]:
            gap = (
                Estimate(0, None, count)
                if each.retriever == first
                else self.score(each.retriever, each.k, against=first)
            )
            shots = Estimate(float(np.mean(list(map(len, each.demos)))), None, count)
            found = {"Score": self.score(each.retriever, each.k), f"Less {first}": gap}
            return found | {"Shots that fit": shots, "n": Estimate(count, None, count)}

        form = "{:.3f}" if self.metric == "cider" else "{:.1%}"
        columns = {"Score": form, f"Less {first}": form, "Shots that fit": "{:.1f}", "n": WHOLE}
        note = (
            f"The score is {SCORES[self.metric].description}. Brackets hold 95% intervals, and differences are paired."
        )
        if removed := self.settings["removed"]:
            note += f" {removed} of the pool's examples had a query's own input and image, and were left out."
        return Table(
            "Retrievers", note, columns, {f"{each.retriever}, k = {each.k}": row(each) for each in self.trials}
        )

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_markdown_(self) -> str:
        return repr(self)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """A comparison that is there moves to `earlier/N`."""
        document = {"content": "interv.comparison", "format_version": FORMAT_VERSION} | asdict(self)
        lines: list[list[object]] = [["retriever", "k", "n", "score", "low", "high"]]
        lines[0] += ["difference", "difference_low", "difference_high", "shots"]
        for each, row in zip(self.trials, self.table.rows.values(), strict=True):
            score, gap, shots, _ = row.values()
            figures = [number for one in (score, gap) for number in (one.value, *(one.interval or (None, None)))]
            lines.append([each.retriever, each.k, len(each.scores), *figures, shots.value])
        texts = json.dumps(document, ensure_ascii=False), f"{self}\n", as_csv(lines)
        with folder.replacing(directory, FILES) as staging:
            for name, text in zip(FILES, texts, strict=True):
                (staging / name).write_bytes(text.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Comparison":
        path = Path(path, FILES[0]) if Path(path).is_dir() else path
        fields = read_versioned(path, "comparison", FORMAT_VERSION)
        try:
            trials = [Trial(**each) for each in fields["trials"]]
            return cls(trials, fields["metric"], fields["clusters"], fields["settings"])
        except (KeyError, TypeError) as error:
            raise IntervError(f"{path} is damaged ({error!r}). Run the comparison again.") from error
