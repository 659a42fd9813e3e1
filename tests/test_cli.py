import io
import json
import shutil
import signal
import subprocess
import sys

import pytest

import interv as iv
from interv.cli import main
from tests import planted, zoo

SMALL = ["--shots", 4, "--queries", 8]


def code(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code


def saved(parts, folder):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    saved(planted.build(), home / "model")
    saved(zoo.build("llama"), home / "other")
    (home / "unknown").mkdir()
    (home / "unknown/config.json").write_text('{"model_type": "bloom"}')
    rows = "".join(f"{example.input};{example.output}\n" for example in planted.task())
    (home / "task.csv").write_text("My task\n\nQuestion;Output\n" + rows)
    shutil.copytree(home / "model", home / "wide")
    config = json.loads((home / "wide/config.json").read_text())
    (home / "wide/config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    (home / "half.json").write_text('[{"input": "\\ud83d", "output": "b"}]')
    (home / "few.csv").write_text("input,output\na,b\nc,d\n")
    (home / "images.csv").write_text("image,output\nlost.png,b\n")
    options = ["--column", "input=question", "--template", r"Q: {input}\nA: {output}\n\n", *SMALL]
    assert code("diagnose", home / "task.csv", "--model", home / "model", "--out", home / "out", *options) == 0
    (home / "cut.safetensors").write_bytes((home / "out/intervention.safetensors").read_bytes()[:-9])
    return home


def test_the_command_equals_the_function(home):
    document = json.loads((home / "out/report.json").read_text())
    report = iv.diagnose(*planted.build(), planted.task(), shots=4, queries=8, progress=False)
    assert document["predictions"] == report.predictions
    assert document["recommendation"]["family"] == "local_static"


def test_apply_answers_a_file_or_single_queries(home, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("input\n300 hot\n301 cold\n")
    assert code("apply", home / "out", tmp_path / "new.csv", "--out", tmp_path / "answers.jsonl") == 0
    assert code("apply", home / "out/intervention.safetensors", "--query", "302 big") == 0
    assert capsys.readouterr().out == "red\ngreen\nblue\n"
    assert json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[1]) == {
        "input": "301 cold",
        "answer": "green",
    }


def test_the_built_in_task_runs_on_a_vision_model_and_an_abstention_saves_no_edit(tmp_path, capsys):
    model = saved(zoo.build("idefics3"), tmp_path / "model")
    options = ["--alpha", 0.5, "--image-size", 16, "--target", "best", *SMALL]
    assert code("diagnose", "scenes", "--model", model, "--out", tmp_path / "out", *options) == 0
    assert "did not learn the task" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.json", "report.html"}
    assert json.loads((tmp_path / "out/report.json").read_text())["prompt"]["image_size"] == 16


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diagnose task.csv --model model --out new", "has no 'input' column"),
        ("diagnose images.csv --model model --out new", "row 2: the image lost.png"),
        ("diagnose few.csv --model model --out new", "Too few examples"),
        ("diagnose half.json --model model --out new", "half of a character"),
        ("diagnose task.csv --model wide --out new --column input=question", "do not have the shapes"),
        ("diagnose lost.csv --model model --out new", "does not exist"),
        ("diagnose few.csv --model model --out new --alpha 0.5", "built-in task"),
        ("diagnose few.csv --model model --out new --column question", "input=question"),
        ("diagnose few.csv --model model --out new --target high", "target is a recovery"),
        ("diagnose scenes --model model --out few.csv --queries 5", "Cannot write"),
        ("diagnose scenes --model unknown --out new --queries 5", "Unknown architecture 'bloom'"),
        ("diagnose scenes --model ./out --out new --queries 5", "Cannot load"),
        ("diagnose task.csv --model model --out new --column input=question --device abacus", "not available"),
        ("apply cut.safetensors --query hot", "corrupt"),
        ("apply out --query hot --model other", "for another model"),
        ("apply out", "Give the queries"),
        ("apply out few.csv --out few.csv", "exists"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(home, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(copy := shutil.copytree(home, tmp_path / "home"))
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*") if path.is_file()}
    assert code(*line.split()) == 2
    assert message in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*") if path.is_file()} == before


def test_termination_while_saving_leaves_nothing(home, tmp_path, monkeypatch):
    monkeypatch.setattr(iv.Report, "to_html", lambda _: signal.raise_signal(signal.SIGTERM))
    options = ["--model", home / "model", "--column", "input=question", *SMALL]
    assert code("diagnose", home / "task.csv", "--out", tmp_path, *options) == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_a_terminal_that_lacks_a_character_still_gets_the_verdict(home, tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    )
    task, options = shutil.copy(home / "task.csv", tmp_path / "α.csv"), ["--column", "input=question", *SMALL]
    assert code("diagnose", task, "--model", home / "model", "--out", tmp_path / "out", *options) == 0
    assert rb"\u03b1 on" in terminal.buffer.getvalue()


def test_a_bad_task_is_refused_without_importing_torch(home):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "interv",
        "diagnose",
        "few.csv",
        "--model",
        "m",
        "--out",
        "new",
    ]
    result = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Too few examples" in result.stderr
    assert "torch" not in result.stderr
    assert "Traceback" not in result.stderr
