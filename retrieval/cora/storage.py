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
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from interv.errors import IntervError
from interv.files import read_versioned, write_atomically
from interv.report.folder import require_writable
from interv.tasks.example import Example
from interv.tasks.images import content_key, open_image
from retrieval.pool import Lazy, Pool, digest

FORMAT_VERSION = 1
MANIFEST, EXAMPLES, IMAGES = "index.json", "examples.jsonl", "index-images"
_DATA, _IMAGE = re.compile(r"index-[0-9a-f]{32}"), re.compile(r"[0-9a-f]{64}\.\w*")


class StoredExamples(Lazy):
    """Each is read from the disk when it is asked for."""

    def __init__(self, data: Path, offsets: np.ndarray) -> None:
        self._lines, self._offsets = np.memmap(data / EXAMPLES, mode="r"), offsets
        self._images = data.absolute().parent / IMAGES

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def fetch(self, row: int) -> Example:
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
    folder: Path, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray], pool: Pool, *, seen: Mapping[Path, Path]
) -> Path:
    """Returns the folder of the new files. `seen` has that of each place where this index was read or written."""
    require_place(folder := folder.resolve())
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if folder in seen and not seen[folder].exists() and (folder / MANIFEST).exists():
            raise IntervError(f"The index in {folder} has changed since this one was read from it. Load it again.")
        (data := folder / f"index-{uuid.uuid4().hex}").mkdir()
        try:
            images, offsets = _write_examples(data, pool)
            for name, array in {**arrays, "keys": pool.keys, "offsets": offsets}.items():
                np.save(data / f"{name}.npy", array, allow_pickle=False)
            _flush(*data.iterdir(), data, folder / IMAGES)
            files = {path.name: _checksum(path) for path in sorted(data.iterdir())}
            head = {"content": "interv.index", "format_version": FORMAT_VERSION, "data": data.name, "files": files}
            manifest = json.dumps(head | {"images": images, **fields}).encode()
        except BaseException:
            shutil.rmtree(data)
            raise
        write_atomically(folder / MANIFEST, manifest)
        _flush(folder)
        for path in folder.iterdir():
            if _DATA.fullmatch(path.name) and path != data:
                shutil.rmtree(path, ignore_errors=True)  # Windows keeps files that are mapped
        for path in folder.glob(f"{IMAGES}/*"):
            if _IMAGE.fullmatch(path.name) and path.name not in images:
                path.unlink()
    return data


def _flush(*paths: Path) -> None:
    for path in paths:
        with suppress(FileNotFoundError, PermissionError):  # Windows does not open folders
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _write_examples(data: Path, pool: Pool) -> tuple[dict[str, int], np.ndarray]:
    """Returns each image file's size, and where each line begins."""
    images, offsets = dict[int, dict[str, Any]](), [0]
    with (data / EXAMPLES).open("wb") as file:
        for example, image in zip(pool.examples, pool.keys["image"].tolist(), strict=True):
            fields: dict[str, Any] = {"input": example.input, "output": example.output}
            fields |= {name: texts for name in ("answers", "options") if (texts := getattr(example, name))}
            if image and image not in images:
                images[image] = _write_image(data.parent / IMAGES, example, image)
            line = json.dumps(fields | images.get(image, {}), ensure_ascii=False)
            offsets.append(offsets[-1] + file.write(line.encode() + b"\n"))
    sizes = {each["image"]: (data.parent / IMAGES / each["image"]).stat().st_size for each in images.values()}
    return sizes, np.array(offsets, dtype=np.int64)


def _write_image(folder: Path, example: Example, encoded: int) -> dict[str, Any]:
    """Under the hash of its content, so that each is kept once."""
    if digest(key := content_key(example)) != encoded:
        raise IntervError(f"{example.where}: the image has changed since it was encoded. Build the index again.")
    if (file := example.image_file) is None:
        open_image(example).save(png := io.BytesIO(), format="png")
        content, suffix = png.getvalue(), "png"
    else:
        content, suffix = file.read_bytes(), re.sub(r"\W", "", file.suffix.lower())
    if not (path := folder / f"{key}.{suffix or 'image'}").exists() or path.read_bytes() != content:
        write_atomically(path, content)
    return {"image": path.name} | ({} if file else {"in_memory": True})


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray], Pool, Path]:
    """The fields, the arrays mapped into memory, the examples, and the folder that those are in."""
    fields = read_versioned(folder / MANIFEST, "index", FORMAT_VERSION)
    try:
        data = folder.resolve() / Path(fields["data"]).name
        paths = {data / Path(name).name: checksum for name, checksum in fields["files"].items()}
        changed = [path.name for path, checksum in paths.items() if _checksum(path) != checksum]
        changed += [name for name, size in fields["images"].items() if (folder / IMAGES / name).stat().st_size != size]
        if changed:
            raise ValueError(f"{changed[0]} is truncated or changed")
        arrays = {p.stem: np.load(p, mmap_mode="r", allow_pickle=False) for p in paths if p.suffix == ".npy"}
        return fields, arrays, Pool(StoredExamples(data, arrays["offsets"]), arrays["keys"]), data
    except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        if read_versioned(folder / MANIFEST, "index", FORMAT_VERSION).get("data") != fields.get("data"):
            return read(folder)  # another process has just saved
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: Exception) -> IntervError:
    return IntervError(f"The index in {folder} is damaged ({cause}). Copy the whole folder again, or build it anew.")
