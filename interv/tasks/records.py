"""JSON, JSON Lines, CSV and TSV files as rows of named cells. Cells stay text: `007` and `NA` are what they say."""

import csv
import io
import json
import warnings
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from interv.errors import IntervError

Record = tuple[str, list[tuple[str, Any]]]  # where the row is, and its (column, cell) pairs

_parse_json = partial(json.loads, parse_int=str, parse_float=str, parse_constant=str)
_JSON_RULES = "JSON needs double quotes, and allows no comments and no comma after the last item."
_HEADER_SEARCH = 50  # lines of title that may stand above a header


def column_key(name: str) -> str:
    return name.strip().casefold()


def read_records(path: Path, required: Collection[str], known: Collection[str]) -> Iterator[Record]:
    """JSON Lines, or a table, whose header is its first row with every `required` column and a `known` one."""
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".csv", ".tsv", ".txt"):
        raise IntervError(f"{path} is not a task file. Save it as .json, .jsonl, .csv or .tsv.")
    if suffix in (".jsonl", ".ndjson"):
        return _objects(_json_lines(path, _text(path)))
    return _table(path, _text(path), required, known)


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise IntervError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from error
    if not text.strip():
        raise IntervError(f"{path} is empty. Add examples to it.")
    if text.lstrip().startswith("```"):
        raise IntervError(f"{path} is wrapped in a Markdown code fence. Remove the lines that start with ```.")
    return text


def read_json(path: Path, **options: Any) -> Any:
    """Numbers stay text."""
    try:
        return _parse_json(_text(path), **options)
    except json.JSONDecodeError as error:
        hint = "If it has one object a line, name it .jsonl." if error.msg == "Extra data" else _JSON_RULES
        raise IntervError(f"{path} is not valid JSON: {error}. {hint}") from error


def json_records(path: Path, items: Any) -> Iterator[Record]:
    if not isinstance(items, list):
        raise IntervError(f'{path} must hold a list of objects, such as [{{"input": "hot", "output": "cold"}}].')
    return _objects((f"{path}, row {number}", item) for number, item in enumerate(items, 1))


def _json_lines(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield f"{path}, row {number}", _parse_json(line)
            except json.JSONDecodeError as error:
                hint = "If the file is one list, name it .json." if line.lstrip().startswith("[") else _JSON_RULES
                raise IntervError(
                    f"{path}, row {number} is not JSON ({error.msg}). Put one object a line. {hint}"
                ) from error


def _objects(items: Iterator[tuple[str, Any]]) -> Iterator[Record]:
    for where, item in items:
        if not isinstance(item, dict):
            raise IntervError(f'{where} is not an object. Write it as {{"input": ..., "output": ...}}.')
        yield where, list(item.items())


def _table(path: Path, text: str, required: Collection[str], known: Collection[str]) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(path, lines, required, known)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, strict=True, skipinitialspace=True)
    number = start + 1  # as a spreadsheet numbers rows
    try:
        for cells in reader:
            number += 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise IntervError(
                    f"{path}, row {number} has more cells than the header. Quote cells that contain {delimiter!r}."
                )
            if list(map(column_key, cells)) == list(map(column_key, header)):
                # Joined files repeat their header, but "input,output" is also a fair example of antonyms.
                warnings.warn(
                    f"{path}, row {number} repeats the header and is skipped. If it is an example, use a JSON file.",
                    stacklevel=2,
                )
            elif any(cell.strip() for cell in cells):
                yield f"{path}, row {number}", list(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise IntervError(
            f'{path}, row {number + 1} cannot be read ({error}). Put a cell that has a " in quotes, and double that ".'
        ) from error


def _find_header(
    path: Path, lines: list[str], required: Collection[str], known: Collection[str]
) -> tuple[int, str, list[str]]:
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    rows = [
        (number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines[:_HEADER_SEARCH])
        for delimiter in delimiters
    ]
    for row in rows:
        names = set(map(column_key, row[2]))
        if names >= set(required) and not names.isdisjoint(known):
            return row
    likeliest = max((cells for _, _, cells in rows), key=lambda c: (len(set(map(column_key, c)) & {*known}), len(c)))
    absent = [name for name in required if name not in map(column_key, likeliest)]
    raise missing_column(str(path), absent[0] if absent else next(iter(known)), likeliest)


def missing_column(where: str, name: str, found: Collection[str]) -> IntervError:
    return IntervError(
        f"{where} has no {name!r} column; it has {', '.join(map(repr, found)) or 'none'}. Rename the column, or map it "
        'with --column output=NAME (in Python, columns={"output": "NAME"}); input and image are mapped the same way.'
    )
