"""An index's folder. docs/formats.md lists its files.

New files go in a folder of their own, and index.json is replaced last, so the folder always holds one whole index.
"""

import hashlib
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from interv.errors import IntervError
from interv.files import read_versioned, write_atomically
from interv.report.folder import require_writable
from interv.tasks.example import Example
from interv.tasks.images import content_key, open_image

FORMAT_VERSION = 1
MANIFEST, EXAMPLES, IMAGES = "index.json", "examples.jsonl", "index-images"
_DATA, _IMAGE = re.compile(r"index-[0-9a-f]{32}"), re.compile(r"[0-9a-f]{64}\.\w*")


class StoredExamples(Sequence[Example]):
    """Each is read from the disk when it is asked for."""

    def __init__(self, data: Path, offsets: np.ndarray) -> None:
        self._lines, self._offsets = np.memmap(data / EXAMPLES, mode="r"), offsets
        self._images = data.absolute().parent / IMAGES

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(row := range(len(self))[index], range):
            return [self[each] for each in row]
        fields = json.loads(self._lines[self._offsets[row] : self._offsets[row + 1]].tobytes())
        if name := fields.get("image"):
            fields["image"] = self._images / Path(name).name
        if fields.pop("in_memory", False):  # as it was given, since its key is that of its pixels
            fields["image"] = open_image(Example(**fields))
        return Example(**fields)


def require_place(folder: str | os.PathLike[str]) -> None:
    """Raise now, rather than after the build, if an index could not be saved there."""
    require_writable(folder)
    if (manifest := Path(folder, MANIFEST)).exists():
        try:
            read_versioned(manifest, "index", FORMAT_VERSION)
        except IntervError as error:
            raise IntervError(
                f"Saving would replace {manifest}. Remove it, or choose another folder. ({error})"
            ) from error


def write(
    folder: Path,
    fields: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    examples: Iterable[Example],
    *,
    replaces: Path | None,
) -> Path:
    """Returns the folder of the new files. `replaces` is that of the files which this index was read from."""
    require_place(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if replaces and replaces.parent == folder.resolve() and not replaces.exists() and (folder / MANIFEST).exists():
            raise IntervError(f"The index in {folder} has changed since this one was read from it. Load it again.")
        (data := folder.resolve() / f"index-{uuid.uuid4().hex}").mkdir()
        try:
            images, offsets = _write_examples(data, examples)
            for name, array in {**arrays, "offsets": offsets}.items():
                np.save(data / f"{name}.npy", array, allow_pickle=False)
            for path in data.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            files = {path.name: _checksum(path) for path in sorted(data.iterdir())}
            head = {"content": "interv.index", "format_version": FORMAT_VERSION, "data": data.name, "files": files}
            manifest = json.dumps(head | dict(fields)).encode()
        except BaseException:
            shutil.rmtree(data)
            raise
        write_atomically(folder / MANIFEST, manifest)
        for path in folder.iterdir():
            if _DATA.fullmatch(path.name) and path.name != data.name:
                shutil.rmtree(path, ignore_errors=True)  # Windows keeps files that are mapped
        for path in folder.glob(f"{IMAGES}/*"):
            if _IMAGE.fullmatch(path.name) and path.name not in images:
                path.unlink()
    return data


def _write_examples(data: Path, examples: Iterable[Example]) -> tuple[set[str], np.ndarray]:
    images, offsets = set(), [0]
    with (data / EXAMPLES).open("wb") as file:
        for example in examples:
            fields: dict[str, Any] = {"input": example.input, "output": example.output}
            fields |= {name: texts for name in ("answers", "options") if (texts := getattr(example, name))}
            if example.image is not None:
                fields |= _write_image(data.parent / IMAGES, example)
                images.add(fields["image"])
            offsets.append(offsets[-1] + file.write(json.dumps(fields, ensure_ascii=False).encode() + b"\n"))
    return images, np.array(offsets, dtype=np.int64)


def _write_image(folder: Path, example: Example) -> dict[str, Any]:
    """Under the hash of its content, so that each is kept once."""
    assert example.image is not None
    if isinstance(example.image, Image.Image):
        if not (path := folder / f"{content_key(example)}.png").exists():
            open_image(example).save(png := io.BytesIO(), format="png")
            write_atomically(path, png.getvalue())
        return {"image": path.name, "in_memory": True}
    suffix = re.sub(r"\W", "", Path(example.image).suffix.lower()) or "image"
    if not (path := folder / f"{content_key(example)}.{suffix}").exists():
        write_atomically(path, Path(example.image).read_bytes())
    return {"image": path.name}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray], StoredExamples, Path]:
    """The fields, the arrays mapped into memory, the examples, and the folder that those are in."""
    fields = read_versioned(folder / MANIFEST, "index", FORMAT_VERSION)
    try:
        data = folder.resolve() / Path(fields["data"]).name
        paths = {data / Path(name).name: checksum for name, checksum in fields["files"].items()}
        for path, checksum in paths.items():
            if _checksum(path) != checksum:
                raise ValueError(f"{path.name} is truncated or changed")
        arrays = {
            path.stem: np.load(path, mmap_mode="r", allow_pickle=False) for path in paths if path.suffix == ".npy"
        }
        return fields, arrays, StoredExamples(data, arrays["offsets"]), data
    except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: Exception) -> IntervError:
    return IntervError(f"The index in {folder} is damaged ({cause}). Copy the whole folder again, or build it anew.")
