"""A task: examples from a file, a folder of images, or code."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from interv.errors import IntervError
from interv.tasks import official
from interv.tasks.datasets import from_dataset, open_parquet, parquet_shards
from interv.tasks.example import Example
from interv.tasks.images import SUFFIXES
from interv.tasks.records import json_records, read_json, read_records
from interv.tasks.rows import Columns, composed, from_records


class Task(Sequence[Example]):
    def __init__(self, examples: Iterable[Example], *, name: str = "task") -> None:
        self.examples, self.name = tuple(examples), name
        for example in self.examples:
            if not isinstance(example, Example):
                raise IntervError(f"A task is made of iv.Example(input, output), not of {type(example).__name__}.")

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        columns: Mapping[str, str] | None = None,
        labelled: bool = True,
        images: str | os.PathLike[str] | None = None,
    ) -> "Task":
        """Read JSON, JSON Lines, CSV, TSV or Parquet, a benchmark's own files, or a folder of class folders.

        `columns` maps our names to the file's, as in {"input": "question"}. With `labelled=False` outputs are optional.
        `images` is the folder of the images, if it is not where the file implies.
        """
        path = Path(path)
        if not path.exists():
            raise IntervError(f"{path} does not exist. Give a task file or a folder of images.")
        try:
            examples = list(_read(path, columns, labelled, None if images is None else Path(images)))
        except OSError as error:
            raise IntervError(f"{path} cannot be read: {error}.") from error
        if not examples:
            fix = "A folder needs one sub-folder of images per class." if path.is_dir() else "Add rows to it."
            raise IntervError(f"{path} has no examples. {fix}")
        return cls(examples, name=path.resolve().stem)

    @classmethod
    def from_dataset(
        cls, dataset: Any, *, columns: Mapping[str, str] | None = None, labelled: bool = True, name: str = "task"
    ) -> "Task":
        """One split of a Hugging Face dataset. Class labels become their names, and images are decoded when needed."""
        if not (examples := list(from_dataset(dataset, columns, labelled, "The dataset", Path()))):
            raise IntervError("The dataset has no rows. Give one that has.")
        return cls(examples, name=name)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Task": ...
    def __getitem__(self, index: int | slice) -> "Example | Task":
        return Task(self.examples[index], name=self.name) if isinstance(index, slice) else self.examples[index]

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self)} examples)"


def as_examples(items: Iterable[Example | str], what: str) -> list[Example]:
    """Accept bare strings as inputs."""
    if isinstance(items, str | Example):
        raise IntervError(f"{what} is a list. Put a single one in brackets.")
    return list(Task(Example(item) if isinstance(item, str) else item for item in items))


def _read(path: Path, mapping: Mapping[str, str] | None, labelled: bool, images: Path | None) -> Iterable[Example]:
    if shards := parquet_shards(path):
        return from_dataset(open_parquet(shards), mapping, labelled, str(path), images or shards[0].parent)
    if path.is_dir():
        if (file := official.file_in(path)) is None or not official.recognised(document := read_json(file)):
            return _from_folder(path, labelled)
        return _benchmark(file, document, mapping, labelled, images)
    columns = Columns(mapping, labelled=labelled)
    if path.suffix.lower() != ".json":
        records = read_records(path, columns.required, columns.known)
    elif not official.recognised(document := read_json(path)) or (mapping and isinstance(document, list)):
        records = json_records(path, document)
    else:
        return _benchmark(path, document, mapping, labelled, images)
    return from_records(records, columns, str(path), images or path.parent)


def _benchmark(
    path: Path, document: Any, mapping: Mapping[str, str] | None, labelled: bool, images: Path | None
) -> Iterable[Example]:
    if mapping:
        raise IntervError(f"{path} is in a benchmark's own layout, which has no columns to map. Leave those out.")
    return official.examples(path, document, labelled=labelled, images=images)


def _from_folder(folder: Path, labelled: bool) -> Iterator[Example]:
    def unreadable(error: OSError) -> None:
        raise error  # os.walk would leave the class out

    for directory, subfolders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        for path in (Path(directory, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() not in SUFFIXES:
                continue
            parents = path.relative_to(folder).parts[:-1]
            if labelled and len(parents) != 1:
                raise IntervError(
                    f"{path} is not directly inside a class folder of {folder}. "
                    "Give the folder whose sub-folders are the classes, with the images in them."
                )
            yield Example("", composed(parents[0]) if labelled else "", path.absolute(), source=str(path))
