"""`run_study`, and the study that it returns."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from interv.errors import IntervError
from interv.files import read_versioned
from interv.progress import Stages
from interv.report import folder
from interv.study import hypotheses, picks, summaries
from interv.study.calibration import fit_rule
from interv.study.config import Config, read_config
from interv.study.episodes import Episodes
from interv.study.observation import Observation
from interv.study.runner import Runner
from interv.study.table import Table, as_csv, long_form
from interv.theory.rule import Calibration
from interv.theory.search import FAMILIES

FORMAT_VERSION = 1
JSON = "study.json"
FILES = (JSON, "tables.md", "tables.csv", "episodes.csv", "figure3.svg", "figure4.svg")

_INTERVALS = (
    "Brackets hold 95% intervals, from 10,000 resamples of clusters: the episodes of one model, task and seed. A lone "
    "episode has the interval of its own queries, and 2 to 4 clusters have none. Nor has a correlation that is "
    "undefined in over 5% of the resamples."
)


@dataclass(frozen=True, repr=False)
class Study:
    """Episodes' figures, from which the tables follow without a model. `dataclasses.replace` re-analyses them."""

    observations: list[Observation]
    target: float
    calibration: Calibration
    provenance: dict[str, Any]

    def __post_init__(self) -> None:
        if not self.observations:
            raise IntervError("A study needs at least one episode, and these observations are empty.")

    @cached_property
    def tables(self) -> dict[str, Table]:
        """By title."""
        seen = self.observations
        tables = (
            summaries.compactness(seen),
            *summaries.sweeps(seen),
            summaries.families(seen),
            hypotheses.correlations(seen),
            *picks.selector(seen, self.calibration, self.target),
        )
        return {table.title: table for table in tables}

    def figures(self) -> dict[str, Any]:
        """Matplotlib figures, by name."""
        from interv.study.figures import figures  # matplotlib is slow to import

        return figures(self.observations)

    def calibrate(self) -> Calibration:
        """The selector's rule, fitted to this study's controlled episodes."""
        return fit_rule(self.observations, self.target, self.provenance)

    def __repr__(self) -> str:
        return "\n\n".join([*map(repr, self.tables.values()), _INTERVALS])

    def _repr_markdown_(self) -> str:
        return repr(self)

    def _rows(self) -> list[list[object]]:
        def row(each: Observation) -> dict[str, object]:
            named = {name: getattr(each, name) for name in ("model", "task", "alpha", "seed", "queries", "key")}
            for name, confirm in (("rule_pick", False), ("confirmed_pick", True)):
                named[name] = picks.pick(each, self.calibration, self.target, confirm=confirm)
            for measure in ("accuracy", "recovery"):
                named |= {f"{run}_test_{measure}": getattr(score, measure) for run, score in each.test.items()}
            named |= {f"{family}_follow_up": int(family in each.followed) for family in FAMILIES}
            return named | asdict(each.evidence)

        rows = list(map(row, self.observations))
        return [list(rows[0]), *(list(each.values()) for each in rows)]

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the tables, the figures and study.json. Different ones that are there move to `earlier/N`."""
        from interv.study.figures import as_svg

        document = {"content": "interv.study", "format_version": FORMAT_VERSION} | asdict(self)
        texts = json.dumps(document, indent=1, ensure_ascii=False), f"{self}\n", long_form(self.tables.values())
        parts = *texts, as_csv(self._rows()), *map(as_svg, self.figures().values())
        contents = {name: text.encode() for name, text in zip(FILES, parts, strict=True)}
        folder.require_writable(directory)
        with FileLock(Path(directory, ".lock")):  # two processes can finish together
            paths = [Path(directory, name) for name in FILES]
            if not all(path.is_file() and path.read_bytes() == contents[path.name] for path in paths):
                with folder.replacing(directory, FILES) as staging:
                    for name, content in contents.items():
                        (staging / name).write_bytes(content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Study":
        """From a finished study's folder, or its study.json."""
        path = Path(path, JSON) if Path(path).is_dir() else path
        fields = read_versioned(path, "study", FORMAT_VERSION)
        try:
            observations = list(map(Observation.from_fields, fields["observations"]))
            return cls(
                observations, fields["target"], Calibration.from_fields(fields["calibration"]), fields["provenance"]
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise IntervError(f"{path} is damaged ({error!r}). Run the study again to write it anew.") from error


def run_config(config: Config, out: str | os.PathLike[str], *, progress: bool) -> Study | None:
    calibration = Calibration.load(config.calibration)
    folder.require_writable(out)
    runner = Runner(config, Episodes(Path(out)), calibration, Stages(shown=progress))
    runner.plan()
    runner.run()
    if not all(map(runner.saved, config.cells)):
        return None
    study = Study(list(map(runner.observation, config.cells)), config.target, calibration, runner.provenance())
    study.save(out)
    return study


def run_study(
    config: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Study | None:
    """Run the episodes of a TOML configuration that `out` does not hold yet, and save the tables and figures there.

    Under torchrun each process runs its share, and one that finishes before the others returns None.

    Args:
        data: the folder that task files are relative to; by default the configuration's own.
    """
    return run_config(read_config(config, data), out, progress=progress)
