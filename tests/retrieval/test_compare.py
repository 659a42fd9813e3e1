import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import interv as iv
import retrieval as rt
from interv.tasks.prompts import Prompter
from retrieval.cli import main
from tests import planted, zoo
from tests.retrieval import cases
from tests.retrieval.cases import build, pool

EXAMPLES, QUERIES = pool(40), pool(6, seed=1)
RETRIEVERS = {"ours": {"retriever": "cora", "encoder": cases.encoder()}, "bm25": "bm25"}


def compare(examples=EXAMPLES, queries=QUERIES, family="llama", **options):
    options = {"retrievers": RETRIEVERS, "k": 3, "max_new_tokens": 3, "progress": False} | options
    return rt.compare(*zoo.build(family), examples, queries, **options)


@pytest.mark.parametrize(("family", "metric"), [("llama", "exact"), ("gpt2", "accuracy"), ("idefics3", "exact")])
def test_answers_are_those_of_each_prompt_alone(family, metric):
    images = family in zoo.VISION
    examples, queries = pool(12, images=images), pool(4, seed=1, images=images)
    retrievers = {"ours": {"retriever": "cora", "encoder": cases.encoder("clip" if images else "bert")}}
    result, index = compare(examples, queries, family, metric=metric, k=[0, 3], retrievers=retrievers), build(examples)
    options = {"options": sorted(zoo.WORDS[:4]) if metric == "accuracy" else None, "max_new_tokens": 3, "fast": False}
    for k in (0, 3):
        trial, demos = result.trial("ours", k), [index.demos(query, k) if k else [] for query in queries]
        assert [[examples[row] for row in rows] for rows in trial.demos] == demos
        loaded = zoo.build(family)
        assert trial.answers == [
            iv.predict(*loaded, [q], demos=d, **options)[0] for q, d in zip(queries, demos, strict=True)
        ]
        assert trial.scores == [answer == query.output for answer, query in zip(trial.answers, queries, strict=True)]


def test_a_planted_gain_is_found_with_or_without_the_answers():
    task = planted.task()
    for answers in (True, False):
        options = {"retrievers": ["random", "random:seed=1"], "k": [0, 4], "answers": answers, "progress": False}
        result = rt.compare(*planted.build(), task[20:], task[:20], **options)
        assert [result.score("random", k).value for k in (0, 4)] == [0, 1]
        low, high = result.score("random:seed=1", 4, against="random").interval
        assert -0.2 < low < 0 < high < 0.2 and (result.trials[0].answers is not None) == answers


@pytest.mark.parametrize(("metric", "best"), [("words", 1), ("vqa", 1), ("cider", 2.5)])
def test_each_metric_marks_the_answers(metric, best):
    task = [replace(each, answers=[each.output] * 10) for each in planted.task()]
    options = {"retrievers": ["random"], "k": [0, 4], "metric": metric, "progress": False}
    result = rt.compare(*planted.build(), task[20:], task[:20], **options)
    assert [result.score("random", k).value for k in (0, 4)] == pytest.approx([0, best])


def test_a_label_that_names_a_retriever_is_that_retriever():
    result = compare(retrievers={"bert": {"encoder": cases.encoder()}})
    assert result.trial("bert").demos[0][::-1] == cases.ids(build(EXAMPLES, "bert").search(QUERIES, 3))[0]
    assert result.settings["retrievers"]["bert"]["retriever"] == "bert"


@pytest.mark.parametrize(
    ("last", "message"),
    [("random:seed=-1", "seed is"), ({"retriever": "rices-image", "encoder": cases.encoder("clip")}, "has no image")],
)
def test_the_last_retrievers_mistake_does_not_wait_for_the_first(last, message, monkeypatch):
    monkeypatch.setattr(rt.Retriever, "search", lambda *_: pytest.fail("It was searched"))
    with pytest.raises(iv.IntervError, match=message):
        compare(retrievers=RETRIEVERS | {"last": last})


def test_the_least_similar_demonstrations_are_dropped_whole():
    model, tokenizer = zoo.build("llama")
    prompter = Prompter(model.config, tokenizer, iv.PromptFormat())
    whole, cut = (compare(k=8, max_tokens=budget).trial("bm25").demos for budget in (1000, 60))
    for query, before, after in zip(QUERIES, whole, cut, strict=True):
        lengths = [len(prompter.prompts([EXAMPLES[r] for r in before[-n:]], [query])[0].ids) for n in range(1, 9)]
        assert after == before[-sum(length <= 60 for length in lengths) :] and 0 < len(after) < 8


def test_a_query_in_the_pool_cannot_leak_its_answer():
    leaky, clean = compare([*(replace(e, input=f"{e.input.upper()} ") for e in QUERIES), *EXAMPLES]), compare()
    assert [[row - 6 for row in rows] for rows in leaky.trial("ours").demos] == clean.trial("ours").demos
    assert "6 of the pool's examples" in str(leaky)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": EXAMPLES}, "also a query"),
        ({"queries": ["a red"]}, "no output"),
        ({"retrievers": ["ours"]}, "Unknown retriever"),
        ({"retrievers": ["bm25", "cora:rank=0"]}, "rank is a whole number"),
        ({"retrievers": ["bm25:paper"]}, "needs a value"),
        ({"retrievers": ["bert:truncate=no"]}, "true or false"),
        ({"retrievers": {"mine": {}}}, "Unknown retriever"),
        ({"retrievers": "bm25"}, "is a list"),
        ({"metric": "f1"}, "Unknown metric"),
        ({"metric": "vqa"}, "VQA accuracy needs"),
        ({"metric": "accuracy", "queries": [iv.Example("a", "Red")]}, "not among the pool's outputs"),
        ({"preset": "mrpc"}, "needs two lines"),
        ({"max_tokens": 5}, "Raise the budget"),
        ({"k": -1}, "k is a whole number"),
        ({"family": "bert"}, "does not predict"),
        ({"examples": [iv.Example("a", "b</s>")]}, "control token"),
    ],
)
def test_bad_input_is_refused_before_any_retrieval(options, message, monkeypatch):
    monkeypatch.setattr("retrieval.catalog.Plan.build", lambda *_: pytest.fail("It was built"))
    with pytest.raises(iv.IntervError, match=message):
        compare(**options)


@pytest.mark.parametrize(
    ("name", "example", "text"),
    [
        ("sst5", iv.Example("fine", "good"), "fine It is good\n"),
        ("mrpc", iv.Example("Sentence 1: A {1}\nSentence 2: B", "yes"), 'A {1} Can we say "B"? yes\n'),
        ("qnli", iv.Example("Question: Who?\nSentence: He.", "no"), 'He. Can we know "Who?"? no\n'),
        ("commonsenseqa", iv.Example("Where?\na: here\nb: over there", "b"), "Q: Where?\tA: over there\n"),
        ("swag", iv.Example("She", "sits", options=("sits", "runs")), "She sits\n"),
        ("mtop", iv.Example("call", "[IN:CALL ]"), "call\t[IN:CALL ]\n"),
    ],
)
def test_templates(name, example, text):
    preset = rt.PRESETS[name]
    assert preset.template.format(**vars(preset.rewrite(example))) == text


def test_it_is_saved_whole(tmp_path):
    result = compare(retrievers={"=ours": "bm25", "other": "random"}, metric="accuracy")
    result.save(tmp_path)
    assert rt.Comparison.load(tmp_path) == result
    first, second = csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines())
    assert first["retriever"] == "'=ours"
    assert float(second["difference"]) == pytest.approx(float(second["score"]) - float(first["score"]), abs=1e-5)


def test_differences_are_paired_and_clustered():
    marks = [float(n % 2) for n in range(100)]
    result = compare(k=1)
    trials = [replace(each, scores=marks, demos=[[0]] * 100) for each in result.trials]
    alone, grouped = (replace(result, trials=trials, clusters=c) for c in (range(100), [n % 10 for n in range(100)]))
    assert alone.score("ours").interval == pytest.approx((0.403, 0.597), abs=0.005)
    assert grouped.score("ours").interval == pytest.approx((0.224, 0.776), abs=0.01)
    assert alone.score("ours", against="bm25").interval == pytest.approx((-0.022, 0.022), abs=0.005)


def run(*arguments, status=0):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(list(arguments))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, parts in (("bert", cases.parts("bert")), ("other", cases.parts("bert", 1)), ("lm", zoo.build("llama"))):
        for part in parts:
            part.save_pretrained(name)
    for name, examples in (("pool", EXAMPLES), ("new", QUERIES)):
        Path(f"{name}.csv").write_text("Input;Output\n" + "".join(f"{e.input};{e.output}\n" for e in examples))
    run("build", "pool.csv", "--out", "index", "--encoder", "bert", "--plot", "layers.png")
    run("build", "pool.csv", "--out", "index", "--encoder", "bert", "--layers", "1,9", status=2)
    run("search", "index", "new.csv", "-k", "3", "--out", "hits.jsonl")
    found = [[hit["id"] for hit in json.loads(line)["hits"]] for line in Path("hits.jsonl").read_text().splitlines()]
    assert found == cases.ids(build(EXAMPLES).search(QUERIES, 3)) and Path("layers.png").stat().st_size
    run("search", "index", "--query", "a", "--encoder", "other", status=2)
    assert "differs in its weights" in capsys.readouterr().err
    run("add", "index", "new.csv")
    run("search", "index", "--query", QUERIES[1].input, "-k", "1")
    assert f"1.000     41  {QUERIES[1].input!r}" in capsys.readouterr().out
    retrievers = "--retriever", "cora:encoder=bert:layers=0,2", "--retriever", "bm25"
    run("compare", "pool.csv", "new.csv", "--model", "lm", *retrievers, "-k", "3", "--metric", "accuracy", "--out", "c")
    assert rt.Comparison.load("c").trial("bm25") == compare(metric="accuracy").trial("bm25")


@pytest.mark.parametrize("arguments", [["--help"], ["build", "lost.csv", "--out", "index"]])
def test_help_and_a_refused_file_do_not_import_torch(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "retrieval", *arguments], capture_output=True)
    assert b"retrieval.cli" in done.stderr and b" torch" not in done.stderr
    assert done.returncode == 2 * (len(arguments) > 1)
