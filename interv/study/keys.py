"""An episode's key: a hash of everything that its measurements depend on."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import hf_hub_download

from interv.engine.loading import explained
from interv.study.config import Cell
from interv.tasks.images import content_key
from interv.tasks.splits import NAMES, Splits
from interv.tasks.task import Task

MEASURING = ("hooks", "tasks", "interventions", "engine", "theory", "report/document.py")
_MODEL_FILES = (".safetensors", ".json", ".jinja", ".model", ".txt")
CHOOSING = ("target", "confirm")  # settings that act on an episode's measurements, and do not change them


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _files(root: Path, paths: list[Path]) -> str:
    def content(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return digest({path.relative_to(root).as_posix(): content(path) for path in paths})


@cache
def software(parts: tuple[str, ...] = MEASURING) -> dict[str, str]:
    """Our own code counts by its source, which changes more often than its version."""
    root = Path(__file__).parents[1]
    sources = [path for part in parts for path in (*root.glob(f"{part}/**/*.py"), root / part) if path.is_file()]
    return {"interv": _files(root, sources), "torch": version("torch"), "transformers": version("transformers")}


def revision(model: str) -> str:
    """A hub model's commit, or a hash of a model folder's files."""
    if (folder := Path(model)).is_dir():
        return _files(folder, [path for path in folder.iterdir() if path.suffix in _MODEL_FILES])
    with explained(model):
        return Path(hf_hub_download(model, "config.json")).parent.name


def contents(splits: Splits) -> list[object]:
    return [
        [[e.input, e.output, e.answers, e.options, e.image and content_key(e)] for e in getattr(splits, name)]
        for name in ("demos", *NAMES)
    ]


def episode_key(cell: Cell, splits: Splits, *, revision: str, device: str, dtype: str) -> str:
    measured = {name: value for name, value in asdict(cell.settings).items() if name not in CHOOSING}
    options = None
    if isinstance(cell.source, Task) and cell.settings.scoring == "options":
        options = sorted({example.output for example in cell.source})
    return digest([contents(splits), options, measured, revision, device, dtype, software()])
