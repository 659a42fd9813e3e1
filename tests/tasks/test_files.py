import csv
import json
import os
import unicodedata

import pytest
from PIL import Image

import interv as iv
from interv.tasks.task import as_examples

PAIRS = [("NA", "007"), ("null", "{output}"), ("big, wide", 'a "b"'), ("café", "1.50"), ("two\nlines", "True")]
CLEAN = [("hot", "cold"), ("café", "tea")]


def read(folder, name, text, **options):
    (folder / name).write_bytes(text.encode())
    return iv.Task.from_file(folder / name, **options)


def pairs(task):
    return [(example.input, example.output) for example in task]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".json":
            json.dump(rows, file)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def picture(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4)).save(path, format="PNG")


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv"])
class TestEveryFormat:
    def test_cells_stay_text(self, tmp_path, suffix):
        task = iv.Task.from_file(write(tmp_path / f"words.{suffix}", [{"input": a, "output": b} for a, b in PAIRS]))
        assert list(task) == [iv.Example(*pair) for pair in PAIRS]
        assert task.name == "words"

    def test_gives_the_same_task_as_an_image_folder(self, tmp_path, suffix):
        names = ["cat/1.png", "cat/2.JPG", "dog/1.png"]
        for name in names:
            picture(tmp_path / "pets" / name)
        file = write(tmp_path / f"t.{suffix}", [{"image": f"pets/{name}", "output": name[:3]} for name in names])
        assert list(iv.Task.from_file(file)) == list(iv.Task.from_file(tmp_path / "pets"))
        assert [example.output for example in iv.Task.from_file(file)] == ["cat", "cat", "dog"]

    def test_a_missing_image_names_its_row(self, tmp_path, suffix):
        picture(tmp_path / "a.png")
        file = write(tmp_path / f"t.{suffix}", [{"image": name, "output": "x"} for name in ("a.png", "gone.png")])
        with pytest.raises(iv.IntervError, match=rf"row {2 if 'json' in suffix else 3}: the image gone.png"):
            iv.Task.from_file(file)

    def test_columns_are_mapped(self, tmp_path, suffix):
        file = write(tmp_path / f"t.{suffix}", [{"Question": "hot", "label": "cold", "id": "1"}])
        with pytest.raises(iv.IntervError, match=r"no 'output' column; it has 'Question', 'label', 'id'"):
            iv.Task.from_file(file)
        assert pairs(iv.Task.from_file(file, columns={"input": "question", "output": "label"})) == [("hot", "cold")]

    def test_a_question_beside_an_image_is_not_dropped_in_silence(self, tmp_path, suffix):
        picture(tmp_path / "a.png")
        file = write(tmp_path / f"t.{suffix}", [{"question": "Colour?", "image": "a.png", "output": "black"}])
        with pytest.raises(iv.IntervError, match="no 'input' column; it has 'question'"):
            iv.Task.from_file(file)
        file = write(tmp_path / f"t.{suffix}", [{"licence": "CC0", "image": "a.png", "output": "black"}])
        with pytest.warns(UserWarning, match="images alone and not 'licence'"):
            iv.Task.from_file(file)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "input;output\nhot;cold\ncafé;tea\n"),
        ("t.csv", "input\toutput\nhot\tcold\ncafé\ttea"),
        ("t.tsv", "input,output\nhot,cold\ncafé,tea"),
        ("T.CSV", "\ufeff Input , OUTPUT \r\nhot , cold\r\ncafé,tea\r\n"),
        ("t.csv", "input,output\rhot,cold\rcafé,tea\r"),
        ("t.csv", "My words, by hand\n\ninput,output\n\nhot,cold\n,\ncafé,tea\n\n"),
        ("t.csv", "sep=;\n;output;input;\n0;cold;hot;\n1;tea;café;\n"),
        ("t.csv", unicodedata.normalize("NFD", "input,output\nhot,cold\ncafé,tea")),
        ("t.json", '\ufeff[{"Input": "hot", "Output": "cold"}, {"output": "tea", "input": "cafe\\u0301"}]'),
        ("t.jsonl", '{"input": "hot", "output": "cold"}\r\n\r\n{"input": "café", "output": "tea"}'),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, name, text):
    assert pairs(read(tmp_path, name, text)) == CLEAN


def test_json_numbers_keep_their_spelling(tmp_path):
    assert pairs(read(tmp_path, "t.json", '[{"input": 1.50, "output": true}]')) == [("1.50", "true")]


def test_a_row_that_repeats_the_header_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="row 3 repeats the header"):
        assert pairs(read(tmp_path, "t.csv", "input,output\nhot,cold\ninput,output\ncafé,tea")) == CLEAN


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.xlsx", "PK", "not a task file"),
        ("t.csv", " \n", "is empty"),
        ("t.csv", "input,output\n", "no examples. Add rows"),
        ("t.csv", "```csv\ninput,output\na,b\n```", "code fence"),
        ("t.csv", "input,output\na,b\nc,d,e", "row 3 has more cells"),
        ("t.csv", "input,output\na,b\n\nc", "row 4 has an empty output"),
        ("t.csv", "input,output\n,b", "row 2 has no input"),
        ("t.csv", 'input,output\na,b\n"c,d\ne,f', "row 3 cannot be read"),
        ("t.csv", "input,output,Output\na,b,c", "two columns named 'output'"),
        ("t.csv", "input,output,answers\na,b,[one two]", "row 2: answers is not a readable list"),
        ("t.csv", "input,output,answers\na,b,['a' ... 'z']", "not a readable list"),
        ("t.json", '[{"input": "a", "output": "b"}, {"input": "c"}]', "row 2 has no 'output' column"),
        ("t.json", '[{"input": "a", "output": null}]', "row 1 has an empty output"),
        ("t.json", '[{"input": "a", "output": ["b"]}]', "output must be text"),
        ("t.json", '[{"input": "a", "output": "b"},]', "no comma after the last"),
        ("t.json", '{"input": "a"}\n{"input": "b"}', "name it .jsonl"),
        ("t.json", '{"a": "b"}', "list of objects"),
        ("t.json", '[["a", "b"]]', "row 1 is not an object"),
        ("t.jsonl", '[\n{"input": "a", "output": "b"}\n]', "name it .json"),
        ("t.jsonl", '{"input": "a", "output": "b"}\n\n{oops', "row 3 is not JSON"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(iv.IntervError, match=message):
        read(tmp_path, name, text)


def test_another_encoding_is_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes("input,output\ncafé,tea".encode("cp1252"))
    with pytest.raises(iv.IntervError, match="UTF-8"):
        iv.Task.from_file(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('["a", "b c"]', ("a", "b c")),
        ("['a', 'b, c']", ("a", "b, c")),
        ("['a' 'b c'\n 'd']", ("a", "b c", "d")),
        ("""["it's", 'b\\'"']""", ("it's", "b'\"")),
        ("[1.50, 007]", ("1.50", "007")),
        ("[]", ()),
        ("a, b", ("a, b",)),
    ],
)
def test_lists_in_cells_are_read_as_json_and_pandas_write_them(tmp_path, cell, expected):
    (example,) = iv.Task.from_file(write(tmp_path / "t.csv", [{"input": "q", "output": "a", "answers": cell}]))
    assert example.answers == expected


def test_queries_need_no_output(tmp_path):
    assert pairs(read(tmp_path, "t.csv", "input\nhot\n", labelled=False)) == [("hot", "")]


def test_a_folder_skips_hidden_files_and_composes_class_names(tmp_path):
    for name in ("cafe\u0301/1.png", "cafe\u0301/._1.png", ".cache/1.png", "__MACOSX/1.png", "cafe\u0301/notes.txt"):
        picture(tmp_path / name)
    assert pairs(iv.Task.from_file(tmp_path)) == [("", "café")]


def test_a_folder_above_the_classes_is_refused(tmp_path):
    picture(tmp_path / "train" / "cat" / "1.png")
    with pytest.raises(iv.IntervError, match="not directly inside a class folder"):
        iv.Task.from_file(tmp_path)


def test_an_unreadable_class_is_not_left_out(tmp_path, monkeypatch):
    picture(tmp_path / "cat" / "1.png")
    picture(tmp_path / "dog" / "1.png")
    scandir = os.scandir

    def guarded(path):
        if str(path).endswith("dog"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(iv.IntervError, match="Permission denied"):
        iv.Task.from_file(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iv.Example("a", 3), "holds text"),
        (lambda: iv.Example("a", "b", b"bytes"), "path or a PIL image"),
        (lambda: iv.Task([("a", "b")]), "made of iv.Example"),
        (lambda: iv.Task.from_file("no-such-task.json"), "does not exist"),
        (lambda: as_examples("one query", "queries"), "brackets"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(iv.IntervError, match=message):
        make()
