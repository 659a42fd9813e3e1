import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import interv as iv
from tests import planted

FILES = {"report.json", "report.html", "intervention.safetensors"}


@pytest.fixture(scope="module")
def report():
    return iv.diagnose(*planted.build(), planted.task(), shots=4, queries=np.int64(12), progress=False)


def advised(report, **changes):
    return replace(report, recommendation=replace(report.recommendation, **changes))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def words(report):
    return " ".join(str(report).split())


def test_the_json_has_the_documented_fields(report):
    document = json.loads(report.to_json())
    assert document["format_version"] == 1
    assert document["accuracy"] == {"zero_shot": 0, "explicit": 1}
    assert document["n"] == len(document["splits"]["test"]) == len(document["predictions"]["explicit"]) == 12
    assert {name: (each["accuracy"], each["recovery"]) for name, each in document["families"].items()} == {
        name: (family.accuracy.value, family.recovery) for name, family in report.families.items()
    }
    assert {"family": "local_static", "accuracy": 1, "recovery": 1}.items() <= document["recommendation"].items()
    manual = Path("docs/formats.md").read_text(encoding="utf-8")
    assert [name for name in (*document, *document["families"]["local_static"]) if f"`{name}`" not in manual] == []


def test_the_json_is_strict(report):
    assert json.loads(replace(report, kappa=float("nan")).to_json(), parse_constant=pytest.fail)["kappa"] is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "One fixed vector can replace the 4 demonstrations"),
        ({"recovery": 0.4}, "the test queries do not confirm it"),
        ({"recovery_interval": None}, "the test queries do not confirm it"),
        ({"recovery_interval": (-0.1, 3)}, "the test queries do not confirm it"),
        ({"family": "explicit", "reason": "no_gain"}, "The test queries disagree"),
        ({"recovery": None}, "recovery is undefined there"),
        ({"family": "explicit", "reason": "missed_target"}, "Keep the 4 demonstrations"),
        ({"family": "explicit", "reason": "no_gain"}, "did not learn the task"),
    ],
)
def test_the_verdict_and_the_page_say_what_happened(report, changes, expected):
    changed = advised(report, **changes)
    assert expected in words(changed)
    assert expected in changed.to_html()
    assert ("can replace" in words(changed)) == (not changes)


def test_a_task_that_is_solved_zero_shot_is_not_called_unlearnt(report):
    solved = replace(report, validation_accuracy=dict.fromkeys(report.accuracy, report.accuracy["explicit"]))
    text = words(advised(solved, family="explicit", reason="no_gain"))
    assert "does about as well without" in text and "larger model" not in text


def test_demonstrations_no_better_than_one_answer_are_pointed_out(report):
    test = [replace(query, output="red") for query in report.splits.test[:10]] + report.splits.test[10:]
    assert "always answering 'red'" in words(replace(report, splits=replace(report.splits, test=test)))
    assert "always answering" not in words(report)


def test_the_verdict_gives_n_intervals_the_contrast_and_a_length_mismatch(report):
    text = words(replace(report, length_mismatch=[0, -3]))
    assert all(part in text for part in ("n = 12", "100% (76% to 100%)", "total contrast", "up to 3 tokens"))
    assert "differ in length" not in words(report)


def test_users_text_stays_text(report, tmp_path):
    text = "<script>x</script> {{ 7*7 }} $a_ [bold]"
    image = tmp_path / "private" / "<img>.png"
    test = [iv.Example(text, text, image), iv.Example(text, text, Image.new("RGB", (1, 1))), *report.splits.test[2:]]
    changed = replace(
        report,
        task=text,
        splits=replace(report.splits, test=test),
        prompts=dict.fromkeys(report.prompts, text),
        predictions={name: [text] * 12 for name in report.predictions},
    )
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), texts.append
    parser.feed(changed.to_html())
    assert "script" not in {tag for tag, _ in tags}
    assert {attrs[name][:5] for _, attrs in tags for name in ("src", "href") if name in attrs} == {"data:"}
    assert texts.count(text) >= 12 * 6
    assert "private" not in changed.to_json() + changed.to_html()


def test_a_new_result_moves_the_earlier_one_aside_whole(report, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    report.save(tmp_path)
    first = contents(tmp_path)
    assert set(first) == FILES | {"notes.txt"}
    advised(report, family="explicit", reason="missed_target").save(tmp_path)
    assert not (tmp_path / "intervention.safetensors").exists()
    report.save(tmp_path)
    assert contents(tmp_path / "earlier/1") == {name: first[name] for name in FILES}
    assert set(contents(tmp_path / "earlier/2")) == {"report.json", "report.html"}
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("step", range(8))
def test_an_interrupted_save_changes_nothing(report, tmp_path, monkeypatch, step):
    monkeypatch.setattr(iv.Report, "to_html", lambda self: self.task)
    report.save(tmp_path)
    before, steps = contents(tmp_path), iter(range(100))

    def interrupting(original):
        def call(*args, **kwargs):
            result = original(*args, **kwargs)
            if next(steps) == step:
                raise KeyboardInterrupt
            return result

        return call

    for name in ("write_text", "rename"):
        monkeypatch.setattr(Path, name, interrupting(getattr(Path, name)))
    with pytest.raises(KeyboardInterrupt):
        replace(report, task="another").save(tmp_path)
    assert contents(tmp_path) == before
