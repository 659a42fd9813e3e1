"""A study's TOML file. docs/studies.md lists its keys."""

import difflib
import os
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from interv.errors import IntervError
from interv.tasks.controlled.episode import controlled
from interv.tasks.splits import Splits, split
from interv.tasks.task import Task
from interv.theory.settings import Settings

MOST_EPISODES = 100_000

_SETTINGS: dict[str, Any] = {"seed": int, "shots": int, "queries": int, "counterfactuals": int, "protocol": str}
_SETTINGS |= {"scoring": str, "template": str, "image_size": int, "tiling": bool}
_SHARED = {"models": [str], "episodes": int, **_SETTINGS}  # at the top, or in a task for that task alone
_STUDY = {"tasks": [dict], "target": float, "calibration": str, "device": str, "dtype": str, "traces": bool}
_NATURAL = {"name": str, "file": str, "columns": dict}
_SCENES = {"answers": str, "scenes": str, "objects": int, "rules": int, "size": int}
_CONTROLLED = {"name": str, "alphas": [float], **_SCENES}
_DRAWS = ("models", "episodes", "seed", "alphas")  # episodes that differ only in these are of one task
_KINDS = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false", dict: "a table"}


@dataclass(frozen=True)
class Cell:
    """One episode of a study."""

    model: str
    task: str
    alpha: float | None  # None for a natural task
    settings: Settings
    source: Task | Mapping[str, Any]  # the examples, or the options of `controlled`

    def splits(self) -> Splits:
        sizes: dict[str, Any] = {name: getattr(self.settings, name) for name in ("seed", "shots", "queries")}
        if isinstance(self.source, Task):
            return split(self.source, **sizes)
        assert self.alpha is not None
        return controlled(self.alpha, **sizes, **self.source)

    def __str__(self) -> str:
        alpha = "" if self.alpha is None else f", α = {self.alpha:g}"
        return f"{self.task}{alpha}, seed {self.settings.seed}, on {self.model}"


@dataclass(frozen=True)
class Config:
    cells: list[Cell]  # by model, task, seed and α
    target: float
    calibration: Path | None
    device: str | None
    dtype: str | None
    traces: bool
    table: dict[str, Any]  # the file, as it was read


@contextmanager
def located(where: object) -> Iterator[None]:
    try:
        yield
    except IntervError as error:
        raise IntervError(f"{where}: {error}") from error


def read_config(path: str | os.PathLike[str], data: str | os.PathLike[str] | None = None) -> Config:
    """Task files are relative to `data`, by default the configuration's own folder."""
    path = Path(path)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise IntervError(f"{path} cannot be read as TOML in UTF-8 ({error}).") from error
    with located(path):
        _check(table, _SHARED | _STUDY)
        if "tasks" not in table:
            raise IntervError("There are no tasks. Add a [[tasks]] table with a file, or with alphas.")
        target = float(Settings(target=table.get("target", Settings.target)).target)
        shared = {key: value for key, value in table.items() if key in _SHARED}
        cells: list[Cell] = []
        unnamed: dict[str, dict[str, Any]] = {}
        for number, entry in enumerate(table["tasks"], start=1):
            with located(f"task {number}"):
                _check(entry, _SHARED | (_CONTROLLED if "alphas" in entry else _NATURAL))
                cells += _cells(shared | entry, Path(data or path.parent), room=MOST_EPISODES - len(cells))
                own = {key: value for key, value in (shared | entry).items() if key not in _DRAWS}
                if "name" not in entry and unnamed.setdefault(cells[-1].task, own) != own:
                    raise IntervError(
                        f"It and an earlier, different task would be pooled as {cells[-1].task!r}. Give one a name."
                    )
        if repeated := [name for name, count in Counter(map(str, cells)).items() if count > 1]:
            raise IntervError(f"An episode is listed twice ({repeated[0]}). Remove one, or give its task another name.")
        if mixed := {c.task for c in cells if c.alpha is None} & {c.task for c in cells if c.alpha is not None}:
            raise IntervError(f"A file and a controlled task are both named {min(mixed)!r}. Give one another name.")
    models = list(dict.fromkeys(cell.model for cell in cells))
    return Config(
        cells=sorted(cells, key=lambda cell: models.index(cell.model)),
        target=target,
        calibration=path.parent / table["calibration"] if "calibration" in table else None,
        device=table.get("device"),
        dtype=table.get("dtype"),
        traces=table.get("traces", False),
        table=table,
    )


def _check(table: dict[str, Any], kinds: dict[str, Any]) -> None:
    def suits(value: Any, kind: type) -> bool:
        return type(value) is kind or (kind is float and type(value) is int)

    for key, value in table.items():
        if key not in kinds:
            near = difflib.get_close_matches(key.lower(), kinds, n=1, cutoff=0.75)
            if key in _STUDY:
                raise IntervError(f"{key!r} is for the whole study. Move it above the first [[tasks]].")
            raise IntervError(f"{key!r} is not a key here. Use {near[0] if near else 'one of: ' + ', '.join(kinds)}.")
        if isinstance(kind := kinds[key], list):
            if not (isinstance(value, list) and value and all(suits(each, kind[0]) for each in value)):
                raise IntervError(f"{key} is a list of one or more, each {_KINDS[kind[0]]}; got {value!r}.")
        elif not suits(value, kind):
            raise IntervError(f"{key} is {_KINDS[kind]}; got {value!r}.")


def _cells(entry: dict[str, Any], data: Path, *, room: int) -> list[Cell]:
    if "models" not in entry:
        raise IntervError('It has no models. Add models = ["NAME"], to it or above the first [[tasks]].')
    if (episodes := entry.get("episodes", 1)) < 1:
        raise IntervError(f"episodes is at least 1; got {episodes}.")
    alphas = [float(alpha) for alpha in entry["alphas"]] if "alphas" in entry else [None]
    if len(entry["models"]) * episodes * len(alphas) > room:
        raise IntervError(f"A study has at most {MOST_EPISODES:,} episodes. Use fewer.")
    settings = Settings(**{key: value for key, value in entry.items() if key in _SETTINGS})
    source: Task | Mapping[str, Any]
    if "alphas" in entry:
        name, source = "controlled", {key: value for key, value in entry.items() if key in _SCENES}
    elif "file" in entry:
        if not all(isinstance(column, str) for column in entry.get("columns", {}).values()):
            raise IntervError('columns maps our names to the file\'s, as in { input = "question" }.')
        source = Task.from_file(data / Path(entry["file"]).expanduser(), columns=entry.get("columns"))
        name = source.name
    else:
        raise IntervError("It needs a file, or alphas for the controlled family.")
    return [
        Cell(model, entry.get("name", name), alpha, replace(settings, seed=settings.seed + episode), source)
        for model in entry["models"]
        for episode in range(episodes)
        for alpha in alphas
    ]
