"""The folder of a result. Its files always belong to one run, and no earlier run's are lost."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from interv.errors import IntervError

JSON, PAGE, INTERVENTION = "report.json", "report.html", "intervention.safetensors"
EARLIER = "earlier"
FILES = (JSON, PAGE, INTERVENTION)


def require_writable(directory: str | os.PathLike[str]) -> None:
    """Raise now, rather than after the run, if a result could not be saved there. It creates nothing."""
    earlier = Path(directory, EARLIER).absolute()
    for wanted in (earlier.parent, earlier):
        existing = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise IntervError(
                f"Cannot write to {directory} ({existing}: {error.strerror}). Choose another output folder."
            ) from error


@contextmanager
def replacing(directory: str | os.PathLike[str], names: Sequence[str] = FILES) -> Iterator[Path]:
    """Yield a folder for the new files. They take the old ones' place only if the block completes.

    The first of `names` leaves first and arrives last, so it marks a whole result.
    """
    require_writable(directory)
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".partial-") as name:
        staging = Path(name)
        yield staging
        for path in staging.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        archive = next(path for number in count(1) if not (path := directory / EARLIER / str(number)).exists())
        moves = [(directory / name, archive / name) for name in names]
        moves += [(staging / name, directory / name) for name in reversed(names)]
        _move_all([(source, target) for source, target in moves if source.exists()])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.rename(source)
        raise
