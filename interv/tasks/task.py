"""A task: examples from a file, a folder of images, or code."""

import ast
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.images import SUFFIXES
from interv.tasks.records import Record, column_key, missing_column, read_records

FIELDS = ("input", "output", "image", "answers", "options")
_LIST_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[-+]?[\d.]+|True|False)(?:\s*,\s*|\s+|$)""")
_LIKE_INPUT = ("input", "question", "query", "prompt", "instruction", "text", "sentence")


class Task(Sequence[Example]):
    def __init__(self, examples: Iterable[Example], *, name: str = "task") -> None:
        self.examples, self.name = tuple(examples), name
        for example in self.examples:
            if not isinstance(example, Example):
                raise IntervError(f"A task is made of iv.Example(input, output), not of {type(example).__name__}.")

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, columns: Mapping[str, str] | None = None, labelled: bool = True
    ) -> "Task":
        """Read JSON, JSON Lines, CSV or TSV, or a folder with one sub-folder of images per class.

        `columns` maps our names to the file's, as in {"input": "question"}. With `labelled=False` outputs are optional.
        """
        path = Path(path)
        if not path.exists():
            raise IntervError(f"{path} does not exist. Give a task file or a folder of images.")
        try:
            examples = list(_from_folder(path, labelled) if path.is_dir() else _from_rows(path, columns, labelled))
        except OSError as error:
            raise IntervError(f"{path} cannot be read: {error}.") from error
        if not examples:
            fix = "A folder needs one sub-folder of images per class." if path.is_dir() else "Add rows to it."
            raise IntervError(f"{path} has no examples. {fix}")
        return cls(examples, name=path.resolve().stem)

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
            yield Example("", _composed(parents[0]) if labelled else "", path.absolute(), source=str(path))


def _from_rows(path: Path, columns: Mapping[str, str] | None, labelled: bool) -> Iterator[Example]:
    columns = columns or {}
    if unknown := set(columns) - set(FIELDS):
        raise IntervError(f"Cannot map {min(unknown)!r}. Map one of {', '.join(FIELDS)} to a column of the file.")
    names = {field: column_key(columns.get(field, field)) for field in FIELDS}
    required = [names[field] for field in FIELDS if field in columns or (labelled and field == "output")]
    found: dict[str, None] = {}
    for record in read_records(path, required, [names["input"], names["image"]]):
        found |= dict.fromkeys(column_key(name) for name, _ in record[1])
        yield _example(record, names, required, path.parent, labelled)
    if names["input"] not in found and (unread := [name for name in found if name and name not in names.values()]):
        if any(word in name for name in unread for word in _LIKE_INPUT):
            raise missing_column(str(path), "input", found)
        warnings.warn(
            f"{path} has no 'input' column, so the model sees the images alone and not {', '.join(map(repr, unread))}. "
            'If one of those is the question, map it with --column input=NAME (in Python, columns={"input": "NAME"}).',
            stacklevel=3,
        )


def _example(record: Record, names: dict[str, str], required: list[str], folder: Path, labelled: bool) -> Example:
    where, pairs = record
    keys = [column_key(name) for name, _ in pairs]
    for name in [*required, names["image"] if names["image"] in keys else names["input"]]:
        if name not in keys:
            raise missing_column(where, name, [name for name, _ in pairs])
    if repeated := [name for name in names.values() if keys.count(name) > 1]:
        raise IntervError(f"{where} has two columns named {repeated[0]!r}. Rename or remove one.")
    cells = {field: pairs[keys.index(name)][1] for field, name in names.items() if name in keys}
    text, output, image = (_text(cells.get(field), where, field) for field in ("input", "output", "image"))
    if labelled and not output:
        raise IntervError(f"{where} has an empty output. Fill it in or remove the row.")
    if not text and not image:
        raise IntervError(f"{where} has no input and no image. Fill one in or remove the row.")
    file = (folder / image.replace("\\", "/")).absolute() if image else None
    if file and not file.is_file():
        raise IntervError(f"{where}: the image {image} was not found. Paths are relative to {folder.absolute()}.")
    answers, options = (_texts(cells.get(field), where, field) for field in ("answers", "options"))
    return Example(_composed(text), _composed(output), file, answers=answers, options=options, source=where)


def _text(cell: Any, where: str, field: str) -> str:
    if isinstance(cell, list | dict):
        raise IntervError(f"{where}: {field} must be text, not a list or object. Other right answers go in 'answers'.")
    return json.dumps(cell) if isinstance(cell, bool) else "" if cell is None else str(cell).strip()


def _composed(text: str) -> str:
    """macOS writes é as two characters, which a tokenizer reads as another word."""
    return unicodedata.normalize("NFC", text)


def _texts(cell: Any, where: str, field: str) -> tuple[str, ...]:
    if isinstance(cell, str) and cell.strip().startswith("["):
        try:
            cell = _written_list(cell.strip())
        except (ValueError, SyntaxError) as error:
            raise IntervError(f'{where}: {field} is not a readable list. Write it as ["one", "two"].') from error
    texts = (_composed(_text(item, where, field)) for item in (cell if isinstance(cell, list) else [cell]))
    return tuple(filter(None, texts))


def _written_list(text: str) -> list[Any]:
    """JSON, or a list as pandas writes it. An array comes without commas, and Python would join its strings."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError:
        inside = text[1:-1].strip()
        items = _LIST_ITEM.findall(inside)
        if not text.endswith("]") or _LIST_ITEM.sub("", inside) or "..." in items:  # NumPy shortens long arrays
            raise
        return [ast.literal_eval(item) if item[0] in "'\"" else item for item in items]
