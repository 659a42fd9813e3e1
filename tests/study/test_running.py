"""Studies of tiny models, from the configuration file to the tables."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import interv as iv
from interv.engine.features import ImageFeatures
from interv.study import keys, runner
from interv.study.config import read_config
from interv.study.study import FILES
from tests import planted, zoo

TOP = 'models = ["model"]\nshots = 4\nqueries = 6\ncounterfactuals = 1\n'
TASK = '[[tasks]]\nfile = "task.csv"\n'
SCENES = '[[tasks]]\nmodels = ["vlm"]\nalphas = [0, 1]\nshots = 8\nqueries = 5\nrules = 2\nsize = 128\n'
WHOLE = f"{TOP}traces = true\n{TASK}episodes = 3\n{SCENES}"
COMMAND = ["-m", "interv", "study", "whole.toml", "--out"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    for name, parts in (("model", planted.build()), ("vlm", zoo.build("idefics3")), ("bert", zoo.build("bert"))):
        for part in parts:
            part.save_pretrained(home / name)
    shutil.copytree(home / "model", home / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    (home / "task.csv").write_text("input,output\n" + "".join(f"{e.input},{e.output}\n" for e in planted.task()))
    (home / "whole.toml").write_text(WHOLE)
    subprocess.run([sys.executable, *COMMAND, "out"], cwd=home, env=ONE_THREAD, check=True)
    return home


@pytest.fixture
def home(made, tmp_path, monkeypatch):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


class Loaded(Exception):
    pass


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(*_, **__):
        raise Loaded

    monkeypatch.setattr(runner, "load_weights", refuse)


def run(text):
    Path("study.toml").write_text(text)
    return iv.run_study("study.toml", "out", progress=False)


def results(folder):
    return {name: (folder / name).read_text() for name in FILES}


def test_an_episode_is_the_diagnosis_with_its_settings(home):
    each = iv.Study.load("out").observations[1]
    report = iv.diagnose(
        *planted.build(), planted.task(), shots=4, queries=6, counterfactuals=1, seed=1, progress=False
    )
    assert (each.task, each.seed, each.gain, each.strongest()) == ("task", 1, 1, report.strongest)
    assert vars(each.evidence) == pytest.approx(vars(report.evidence), abs=1e-4)
    for name, outcome in (report.families | report.controls).items():
        assert (each.test[name].accuracy, each.recovery(name)) == (outcome.accuracy.value, outcome.recovery)

    traces = iv.Traces.load(f"out/traces/{each.key}.safetensors")
    assert {query.input for query in traces.queries[-6:]} == {query.input for query in report.splits.validation}
    rows = iv.site_diagnostics(traces)
    for ours, theirs in zip(rows, report.diagnostics, strict=True):
        expected = replace(theirs, static_recovery=None, conditional_recovery=None)
        assert vars(ours) == pytest.approx(vars(expected), abs=1e-3)


def test_a_killed_study_resumes_to_the_same_tables(home):
    process = subprocess.Popen([sys.executable, *COMMAND, "killed"], env=ONE_THREAD)
    while len(list(home.glob("killed/episodes/*.json"))) < 2 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0 and not (home / "killed/study.json").exists()
    kept = {path: path.stat().st_mtime_ns for path in home.glob("killed/episodes/*.json")}
    subprocess.run([sys.executable, *COMMAND, "killed"], env=ONE_THREAD, check=True)
    assert results(home / "killed") == results(home / "out")
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_two_processes_give_the_same_tables(home):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", *COMMAND, "two"], env=ONE_THREAD, capture_output=True, text=True
    )
    assert "2 to run in process 0" in done.stderr and "3 to run in process 1" in done.stderr
    assert results(home / "two") == results(home / "out")
    assert not (home / "two/earlier").exists()


@pytest.mark.parametrize("processes", [1, 2, 3, 5, 8])
def test_shares_cover_each_episode_once(home, processes):
    cells = read_config("whole.toml").cells
    shares = [runner.Share(rank, processes, 0).of(cells) for rank in range(processes)]
    assert sorted(str(cell) for share in shares for cell in share) == sorted(map(str, cells))
    assert sum(map(bool, shares)) == min(processes, len(cells))


def test_names_and_the_target_reuse_episodes_without_a_model(home, no_weights):
    Path("model").rename("moved")
    study = run(f'{TOP.replace("model", "moved").replace("moveds", "models")}target = 2\n{TASK}name = "mine"\nseed = 2')
    assert [(each.model, each.task, each.seed) for each in study.observations] == [("moved", "mine", 2)]
    assert study.tables["The selector"].rows["The rule, confirmed"]["Abstentions"].value == 1


@pytest.mark.parametrize(
    "line",
    [
        "shots = 5",
        "queries = 7",
        "seed = 3",
        "counterfactuals = 2",
        'protocol = "paper"',
        'scoring = "loose"',
        r'template = "{input} {output}\n"',
        'columns = { answers = "input" }',
    ],
)
def test_a_changed_setting_is_run_again(home, no_weights, line):
    run(TOP + TASK)
    with pytest.raises(Loaded):
        run(TOP + TASK + line)


def _change_weights():
    model = planted.build()[0]
    model.model.layers[0].mlp.up_proj.weight.data[5, 7] += 1
    model.save_pretrained("model")


def _rewrite(pattern, old, new):
    for path in Path().glob(pattern):
        path.write_text(path.read_text().replace(old, new))


CHANGES = {
    "weights": _change_weights,
    "outputs": lambda: _rewrite("task.csv", "blue", "cold"),
    "chat template": lambda: _rewrite("vlm/chat_template.jinja", "Assistant", "Mode"),
    "precision": lambda: _rewrite("whole.toml", "traces = true", 'dtype = "bfloat16"'),
    "image size": lambda: _rewrite("whole.toml", "size = 128", "size = 128\nimage_size = 16"),
    "pictures": lambda: _rewrite("whole.toml", "size = 128", "size = 130"),
    "a damaged episode": lambda: next(Path("out/episodes").iterdir()).write_text("{"),
    "lost traces": lambda: next(Path("out/traces").iterdir()).unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_content_is_run_again(home, no_weights, change):
    assert len(iv.run_study("whole.toml", "out", progress=False).observations) == 5
    CHANGES[change]()
    with pytest.raises(Loaded):
        iv.run_study("whole.toml", "out", progress=False)


def test_changed_code_is_run_again(home, no_weights, monkeypatch):
    shutil.copytree(Path(iv.__file__).parent, "copy")
    monkeypatch.setattr(keys, "__file__", "copy/study/keys.py")
    monkeypatch.setattr(keys, "software", keys.software.__wrapped__)
    run(TOP + TASK)
    _rewrite("copy/theory/search.py", "_FINALISTS = ", "_FINALISTS = 1 + ")
    with pytest.raises(Loaded):
        run(TOP + TASK)


def test_options_are_all_of_a_files_outputs(home):
    with Path("task.csv").open("a") as file:
        file.write("a new input,cold\n")
    text = TOP + TASK + 'scoring = "options"'
    keys = []
    for output in ("cold", "hot"):
        _rewrite("task.csv", "input,cold", f"input,{output}")
        keys.append(run(text).observations[0].key)
        episode = json.loads(Path(f"out/episodes/{keys[-1]}.json").read_text())
        assert output in episode["prompt"]["options"] and "a new input" not in str(episode["splits"])
    assert keys[0] != keys[1]


def test_the_papers_configuration_has_the_papers_episodes(home):
    for name in ("vqav2", "gqa", "okvqa", "cvqa"):
        Path(f"{name}.jsonl").write_text('{"input": "a", "output": "b"}')
    cells = read_config(Path(__file__).parents[2] / "benchmarks/studies/paper.toml", home).cells
    assert len(cells) == 2 * 20 * (5 + 4)
    assert {(cell.settings.protocol, cell.settings.shots) for cell in cells} == {("paper", 16)}
    assert len(cells[1].splits().test) == 100


def test_a_picture_is_encoded_once_for_all_episodes(home, monkeypatch):
    seen, encode = [], ImageFeatures._encode
    monkeypatch.setattr(
        ImageFeatures, "_encode", lambda self, pictures: (seen.extend(pictures), encode(self, pictures))
    )
    shutil.rmtree("out")
    run(TOP + SCENES)
    assert len(seen) == len({picture.key for picture in seen}) <= 4 * 5 + 2 * 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models = [", "TOML"),
        (TOP, "no tasks"),
        (TASK, "no models"),
        (TOP + "[[tasks]]", "needs a file"),
        (TOP + TASK + "Shot = 3", "task 1: 'Shot' is not a key here. Use shots"),
        (TOP + TASK + "traces = true", "Move it above"),
        (TOP + TASK + 'models = "model"', "is a list"),
        (TOP + TASK + "episodes = true", "whole number"),
        (TOP + TASK + "episodes = 0", "at least 1"),
        (TOP + TASK + "episodes = 1_000_000_000", "at most 100,000"),
        (TOP + TASK + "columns = { input = 3 }", "columns maps"),
        (TOP + TASK + TASK, "listed twice"),
        (TOP + TASK + TASK + 'name = "again"', "would count twice"),
        (TOP + TASK + TASK + "seed = 1\nshots = 5", "pooled as 'task'"),
        (TOP + TASK + 'seed = 9\nmodels = ["model", "weightless"]', "has no model.safetensors"),
        (TOP + TASK + SCENES + 'name = "task"', "both named"),
        (TOP + "target = 65\n" + TASK, "0.65 for 65%"),
        (TOP + 'dtype = "int8"\n' + TASK, "Unknown dtype"),
        (TOP + 'calibration = "lost.json"\n' + TASK, "lost.json"),
        (TOP + TASK + 'seed = 9\n[[tasks]]\nfile = "lost.csv"', "task 2: .*does not exist"),
        (TOP + TASK + 'seed = 9\nmodels = ["model", "./lost"]', "Cannot load"),
        (TOP + TASK + 'seed = 9\nmodels = ["model", "bert"]', "encoder"),
        (TOP + TASK + "seed = 9\n" + TASK + 'name = "b"\nshots = 200', "Too few examples"),
        (TOP + TASK + "seed = 9\n" + TASK + 'name = "b"\nshots = 100', "context window"),
        (TOP + TASK + "seed = 9\n" + SCENES.replace("vlm", "model"), "only text can be read"),
        (TOP + SCENES.replace("0, 1", "0, 2"), "alpha is a fraction"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_weights_load(home, no_weights, text, message):
    shutil.rmtree("out")
    with pytest.raises(iv.IntervError, match=message):
        run(text)
    assert not Path("out").exists()
