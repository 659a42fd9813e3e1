"""Hugging Face datasets, and the Parquet files that they come as."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from interv.errors import IntervError
from interv.extras import optional
from interv.tasks.example import Example
from interv.tasks.records import Record, column_key
from interv.tasks.rows import Columns, from_records

_CVQA = {"input": "Question", "options": "Options", "output": "Label"}
_ROWS_AT_ONCE = 10_000


def parquet_shards(path: Path) -> list[Path]:
    """The file itself, or a folder's numbered shards if they are all of one split."""
    if not path.is_dir():
        return [path] * (path.suffix.lower() == ".parquet")
    shards = sorted(
        file for pattern in ("[!.]*-of-*.parquet", "data/[!.]*-of-*.parquet") for file in path.glob(pattern)
    )
    if len(splits := {re.sub(r"-\d+-of-\d+.*", "", shard.stem) for shard in shards}) > 1:
        raise IntervError(f"{path} holds several sets: {', '.join(sorted(splits))}. Put one in a folder of its own.")
    if shards and (total := re.search(r"-of-(\d+)", shards[0].name)) and int(total[1]) != len(shards):
        raise IntervError(f"{path} has {len(shards)} of its {int(total[1])} shards. Download the rest.")
    return shards


def open_parquet(shards: list[Path]) -> Any:
    datasets = optional("datasets", "datasets")
    try:
        return datasets.Dataset.from_parquet(list(map(str, shards)))
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise IntervError(f"{shards[0]} cannot be read as Parquet ({error}). Copy it again.") from error


def from_dataset(
    dataset: Any, mapping: Mapping[str, str] | None, labelled: bool, source: str, folder: Path
) -> Iterator[Example]:
    if isinstance(dataset, Mapping):
        raise IntervError(f"This dataset has several parts: {', '.join(map(str, dataset))}. Give one split.")
    if not hasattr(dataset, "features"):
        raise IntervError(f"Expected a Hugging Face dataset, not {type(dataset).__name__}. For a list, use iv.Task.")
    features = dataset.features or {}
    if cvqa := {*_CVQA.values(), "Translated Question"} <= set(features):
        mapping = _CVQA | dict(mapping or {})
    columns = Columns(mapping, labelled=labelled)
    own = {field: name for name in features for field, key in columns.names.items() if column_key(name) == key}

    def cell(row: dict[str, Any], name: str, where: str) -> Any:
        value = row[name]
        numbered = name == own.get("output") and type(value) is int
        if numbered and (names := row.get(own.get("options", "")) or getattr(features.get(name), "names", None)):
            if value in names or (str(value) in names and not cvqa and not hasattr(features.get(name), "names")):
                raise IntervError(f"{where}: the output {value} could be an option or its position. Give it as text.")
            if labelled and not 0 <= value < len(names):  # test splits hide their labels as -1
                raise IntervError(f"{where} has the label {value}, which names no answer. Use a labelled split.")
            return names[value] if 0 <= value < len(names) else None
        if name == own.get("answers") and isinstance(value, list):
            return [each.get("answer", each) if isinstance(each, dict) else each for each in value]
        return (lambda: value) if hasattr(value, "getexif") else value

    def records() -> Iterator[Record]:
        for number, row in enumerate(_rows(dataset, own.get("image")), 1):
            yield (where := f"{source}, row {number}"), [(name, cell(row, name, where)) for name in row]

    return from_records(records(), columns, source, folder)


def _rows(dataset: Any, image: str | None) -> Iterator[dict[str, Any]]:
    """Without decoding a picture."""
    dataset = dataset.with_format(None)
    if not hasattr(dataset, "__len__"):  # a stream, which cannot be asked for a row later
        yield from dataset
        return
    pictured = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]
    texts = dataset.remove_columns(pictured)
    if image in pictured:
        pictures = dataset.select_columns(image).cast_column(image, type(dataset.features[image])(decode=True))
    for start in range(0, len(dataset), _ROWS_AT_ONCE):
        batch = texts[start : start + _ROWS_AT_ONCE] if texts.column_names else {}
        for row in range(start, min(start + _ROWS_AT_ONCE, len(dataset))):
            cells = {name: column[row - start] for name, column in batch.items()} | dict.fromkeys(pictured)
            yield cells | ({image: partial(_picture, pictures, image, row)} if image and image in pictured else {})


def _picture(pictures: Any, name: str, row: int) -> Any:
    return pictures[row][name]
