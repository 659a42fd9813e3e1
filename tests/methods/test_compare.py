import json
from dataclasses import replace
from pathlib import Path

import pytest

import interv as iv
from interv.cli import main
from interv.comparison import running
from tests import planted
from tests.methods.test_methods import QUICK

SMALL = {"shots": 4, "queries": 12, "progress": False}
METHODS = {"task_vector": {}, "live": {"epochs": 1}}


class Interrupted(Exception):
    pass


def fail(*_, **__):
    raise Interrupted


def test_an_interrupted_comparison_resumes_and_its_edits_give_its_figures(tmp_path, monkeypatch):
    loaded, live = planted.build(), iv.METHODS["live"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setitem(iv.METHODS, "live", replace(live, fit=lambda lab, epochs=1: fail()))
        iv.compare(*loaded, planted.task(), methods=METHODS, out=tmp_path, **SMALL)
    monkeypatch.setattr(running, "run_episode", fail)
    monkeypatch.setitem(iv.METHODS, "task_vector", replace(iv.METHODS["task_vector"], fit=lambda lab: fail()))
    result = iv.compare(*loaded, planted.task(), methods=METHODS, out=tmp_path, **SMALL)

    saved, test = json.loads((tmp_path / "report.json").read_text()), result.splits.test
    assert saved["accuracy"] == {"zero_shot": 0, "explicit": 1} and len(saved["methods"]) == 2 + 5 + 1
    for name, row in saved["methods"].items():
        answers = iv.predict(*loaded, test, intervention=iv.load(tmp_path / f"{name}.safetensors"))
        right = sum(answer == each.output for answer, each in zip(answers, test, strict=True)) / len(test)
        assert (row["accuracy"], row["recovery"]) == pytest.approx((right, right)) and min(row["cost"].values()) > 0
        assert row["difference"] == pytest.approx(right - saved["methods"]["selected"]["accuracy"])

    for changed in ({"seed": 1}, {"original": True}, {"template": "{input} {output}\n"}):
        with pytest.raises(Interrupted):
            iv.compare(*loaded, planted.task(), methods=METHODS, out=tmp_path, **SMALL | changed)
    loaded[0].model.layers[0].input_layernorm.weight.data += 1
    with pytest.raises(Interrupted):
        iv.compare(*loaded, planted.task(), methods=METHODS, out=tmp_path, **SMALL)


def test_ten_answers_also_get_vqa_accuracy():
    task = [replace(each, answers=[each.output] * 2 + ["cold"] * 8) for each in planted.task()]
    result = iv.compare(*planted.build(), task, methods=[], **SMALL)
    explicit = result.table.rows["explicit"]
    assert (explicit["Accuracy"].value, explicit["VQA accuracy"].value) == pytest.approx((1, 0.6))


def test_the_test_split_chooses_nothing():
    splits = iv.split(planted.task(), shots=4, queries=8)
    spoilt = replace(splits, test=[replace(each, output="cold") for each in splits.test])
    for name, options in (dict.fromkeys(iv.METHODS) | QUICK).items():
        ours, theirs = (
            iv.fit_method(*planted.build(), s, name, options=options, progress=False) for s in (splits, spoilt)
        )
        assert all(ours.state_dict()[key].equal(each) for key, each in theirs.state_dict().items())


def run(*arguments, status=0):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(list(arguments))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for part in planted.build():
        part.save_pretrained("model")
    Path("task.csv").write_text("input,output\n" + "".join(f"{e.input},{e.output}\n" for e in planted.task(60)))
    common = "compare", "task.csv", "--model", "model", "--out", "out", "--shots", "4", "--queries", "8"
    run(*common, "--method", "lora", status=2)
    run(*common, "--method", "function_vector")
    assert "function_vector" in capsys.readouterr().out and "Time to fit" in Path("out/cost.svg").read_text()
    run("library", "search", "edits", "task.csv", "--model", "model", status=2)
    run("library", "add", "edits", "out/selected.safetensors", "--name", "colours")
    run("library", "list", "edits")
    run("library", "search", "edits", "task.csv", "--model", "model")
    assert "colours: 60 of 60 right, against 0" in capsys.readouterr().out
