"""Rows of named cells as examples."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.records import Record, column_key, missing_column

FIELDS = ("input", "output", "image", "answers", "options")
_LIST_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[-+]?[\d.]+|True|False)(?:\s*,\s*|\s+|$)""")
_LIKE_INPUT = ("input", "question", "query", "prompt", "instruction", "text", "sentence")


class Columns:
    """Which of a source's columns hold our fields."""

    def __init__(self, mapping: Mapping[str, str] | None, *, labelled: bool) -> None:
        mapping = mapping or {}
        if unknown := set(mapping) - set(FIELDS):
            raise IntervError(f"Cannot map {min(unknown)!r}. Map one of {', '.join(FIELDS)} to a column of the file.")
        self.labelled, self.names = labelled, {field: column_key(mapping.get(field, field)) for field in FIELDS}
        self.required = [self.names[field] for field in FIELDS if field in mapping or (labelled and field == "output")]
        self.known = [self.names["input"], self.names["image"]]


def from_records(records: Iterable[Record], columns: Columns, source: str, folder: Path) -> Iterator[Example]:
    """Image paths are relative to `folder`."""
    names, found = columns.names, dict[str, None]()
    for record in records:
        found |= dict.fromkeys(column_key(name) for name, _ in record[1])
        yield _example(record, names, columns.required, folder, columns.labelled)
    if (
        found
        and names["input"] not in found
        and (unread := [name for name in found if name and name not in names.values()])
    ):
        if any(word in name for name in unread for word in _LIKE_INPUT):
            raise missing_column(source, "input", found)
        warnings.warn(
            f"{source} has no 'input' column, so the model sees the images alone and not "
            f"{', '.join(map(repr, unread))}. "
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
    fetch = cells.pop("image") if callable(cells.get("image")) else None
    text, output, image = (_text(cells.get(field), where, field) for field in ("input", "output", "image"))
    if labelled and not output:
        raise IntervError(f"{where} has an empty output. Fill it in or remove the row.")
    if not (text or image or fetch):
        raise IntervError(f"{where} has no input and no image. Fill one in or remove the row.")
    file = (folder / image.replace("\\", "/")).absolute() if image else None
    if file and not file.is_file():
        raise IntervError(f"{where}: the image {image} was not found. Paths are relative to {folder.absolute()}.")
    answers, options = (_texts(cells.get(field), where, field) for field in ("answers", "options"))
    return Example(composed(text), composed(output), fetch or file, answers=answers, options=options, source=where)


def _text(cell: Any, where: str, field: str) -> str:
    if isinstance(cell, list | dict):
        raise IntervError(f"{where}: {field} must be text, not a list or object. Other right answers go in 'answers'.")
    return json.dumps(cell) if isinstance(cell, bool) else "" if cell is None else str(cell).strip()


def composed(text: str) -> str:
    """macOS writes é as two characters, which a tokenizer reads as another word."""
    return unicodedata.normalize("NFC", text)


def _texts(cell: Any, where: str, field: str) -> tuple[str, ...]:
    if isinstance(cell, str) and cell.strip().startswith("["):
        try:
            cell = _written_list(cell.strip())
        except (ValueError, SyntaxError) as error:
            raise IntervError(f'{where}: {field} is not a readable list. Write it as ["one", "two"].') from error
    texts = (composed(_text(item, where, field)) for item in (cell if isinstance(cell, list) else [cell]))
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
