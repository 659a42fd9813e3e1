"""VQAv2, OK-VQA, GQA, VizWiz and COCO captions, as their authors lay them out."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.records import read_json
from interv.tasks.rows import composed

_FILES = re.compile(r".*_questions(_vqa_format)?\.json|captions_.*\.json", re.IGNORECASE)
_PLACES = (".", "annotations", "Annotations", "questions", "Questions")  # where their archives unpack


class _Row(NamedTuple):
    id: str
    question: str
    image: str  # the file's name
    answers: list[str]
    output: str = ""  # by default the commonest answer


_Reader = Callable[[Path, Any], tuple[str, Iterable[_Row]]]  # gives the name of the images' folder too


def file_in(folder: Path) -> Path | None:
    """The folder's one file of questions or captions."""

    def official(path: Path) -> bool:
        if _FILES.fullmatch(path.name):
            return not path.name.startswith(".")
        with path.open("rb") as file:
            return path.stem in ("train", "val", "test") and b'"VizWiz_' in file.read(4096)

    paths = (path for place in _PLACES for path in sorted(folder.glob(f"{place}/*.json")) if path.is_file())
    found = list({path.stat().st_ino: path for path in paths if official(path)}.values())
    if len(found) > 1:
        names = ", ".join(path.relative_to(folder).as_posix() for path in found)
        raise IntervError(f"{folder} holds several sets: {names}. Give one of those files.")
    return found[0] if found else None


def recognised(document: Any) -> bool:
    return _reader(document) is not None


def _reader(document: Any) -> _Reader | None:
    if not isinstance(document, dict | list) or not document:
        return None
    first = next(iter(document.values() if isinstance(document, dict) else document))
    if isinstance(document, list):
        vizwiz = isinstance(first, dict) and "question" in first and str(first.get("image")).startswith("VizWiz_")
        return _vizwiz if vizwiz and "input" not in first else None
    if "questions" in document:
        return _vqa
    if "annotations" in document:
        return _captions if "images" in document else _annotations_alone
    return _gqa if isinstance(first, dict) and "imageId" in first else None


def examples(path: Path, document: Any, *, labelled: bool, images: Path | None) -> Iterator[Example]:
    reader = _reader(document)
    assert reader
    try:
        subfolder, found = reader(path, document)
        rows = list(found)
    except (KeyError, TypeError, AttributeError) as error:
        raise IntervError(f"{path} departs from its official layout ({error!r}). Use the file as released.") from error
    if labelled and (bare := next((row for row in rows if not row.answers), None)):
        raise IntervError(
            f"{path} has no answer for {bare.id}. Put its annotations file beside it or, as test splits have no "
            "answers, use another split."
        )
    files, name = _images(path, subfolder, rows, images), str(path)
    for row in rows:
        answers = [text for each in row.answers if (text := composed(each.strip()))]
        output = composed(row.output.strip()) or (mode(answers) if answers else "")
        question = composed(row.question.strip())
        yield Example(question, output, files[row.image], answers=tuple(answers), source=f"{name}, {row.id}")


def _images(path: Path, subfolder: str, rows: list[_Row], given: Path | None) -> dict[str, Path]:
    roots = [given] if given else [path.absolute().parent, path.absolute().parent.parent]
    places = [root / place for root in roots for place in (subfolder, f"images/{subfolder}", "images", ".")]
    wanted, missing = {row.image for row in rows}, {}
    for place in filter(Path.is_dir, places):
        missing[place] = wanted.difference(os.listdir(place))  # noqa: PTH208
        if not missing[place]:
            return {name: place.absolute() / name for name in wanted}
    nearest = min(missing, key=lambda place: len(missing[place]), default=None)
    if nearest is None or missing[nearest] == wanted:
        raise IntervError(
            f"The images of {path}, such as {rows[0].image}, were not found. Put or link their folder at {places[0]}, "
            "or in Python name it with images=."
        )
    row = next(row for row in rows if row.image in missing[nearest])
    raise IntervError(
        f"{path}, {row.id}: the image {row.image} is not in {nearest}, which lacks {len(missing[nearest]):,} of "
        f"{len(wanted):,}. Unpack the images again."
    )


def _answer(item: dict[str, Any]) -> Any:
    """Ten objects a question would take gigabytes, and most answers repeat."""
    return sys.intern(item["answer"]) if "answer" in item else item


def _vqa(path: Path, document: Any) -> tuple[str, Iterable[_Row]]:
    name, marks = path.name.replace("OpenEnded_", "").replace("questions", "annotations"), {}
    places = (root / place / name for root in (path.parent, path.absolute().parent.parent) for place in _PLACES)
    if name != path.name and (file := next(filter(Path.is_file, places), None)):
        marks = {each["question_id"]: each for each in read_json(file, object_hook=_answer)["annotations"]}
    split = document["data_subtype"].replace("-dev", "")

    def row(question: Any) -> _Row:
        image, number = question["image_id"], question["question_id"]
        if (mark := marks.get(number, {"image_id": image, "answers": []}))["image_id"] != image:
            raise IntervError(f"{path} and its annotations disagree on question {number}. Use files of one release.")
        file = f"COCO_{split}_{image:0>12}.jpg" if image.isdecimal() else image
        return _Row(
            f"question {number}", question["question"], file, mark["answers"], mark.get("multiple_choice_answer", "")
        )

    rows = list(map(row, document["questions"]))
    return rows[0].image.split("_")[1] if rows and rows[0].image.startswith("VizWiz_") else split, rows


def _annotations_alone(path: Path, _: Any) -> tuple[str, Iterable[_Row]]:
    raise IntervError(f"{path} holds answers without their questions. Give the questions file that goes with it.")


def _gqa(_: Path, document: Any) -> tuple[str, Iterable[_Row]]:
    return "images", (
        _Row(
            f"question {key}", each["question"], f"{each['imageId']}.jpg", [each["answer"]] if "answer" in each else []
        )
        for key, each in document.items()
    )


def _vizwiz(_: Path, document: Any) -> tuple[str, Iterable[_Row]]:
    return document[0]["image"].split("_")[1], (
        _Row(f"row {number}", each["question"], each["image"], [one["answer"] for one in each.get("answers", ())])
        for number, each in enumerate(document, 1)
    )


def _captions(path: Path, document: Any) -> tuple[str, Iterable[_Row]]:
    captions = defaultdict(list)
    for each in document["annotations"]:
        captions[each["image_id"]].append(" ".join(each["caption"].split()))
    return path.stem.rpartition("_")[2], (
        _Row(f"image {each['id']}", "", each["file_name"], captions[each["id"]], *captions[each["id"]][:1])
        for each in document["images"]
    )
