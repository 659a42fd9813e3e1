"""Episodes are checked against what a reader sees: their pixels, or their descriptions."""

import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
from scipy import ndimage

import interv as iv
from interv.tasks.controlled.episode import SYMBOLS
from interv.tasks.scenes import COLOURS
from interv.tasks.splits import NAMES, group_key
from tests import zoo

ALPHAS = (0, 0.25, 0.5, 0.75, 1)
PICKS = {
    "leftmost": (min, "x"),
    "rightmost": (max, "x"),
    "highest": (min, "y"),
    "lowest": (max, "y"),
    "smallest": (min, "area"),
    "largest": (max, "area"),
}
ORDER = {"left": 0, "centre": 1, "right": 2, "top": 0, "middle": 1, "bottom": 2, "small": 0, "medium": 1, "large": 2}


def described(alpha, **options):
    return iv.controlled(alpha, **{"scenes": "described", "queries": 12, **options})


def parts(episode):
    return [getattr(episode, name) for name in ("demos", *NAMES)]


def everything(episode):
    return [*episode.demos, *episode.queries]


def cue(example):
    gate, selector = re.search(r"\. (Open|Shut) (\w+)$", example.input).groups()
    return gate == "Open", {"cat": 1, "river": 2, "piano": 3}[selector]


def rule_index(example):
    gate, selector = cue(example)
    return selector if gate else 0


def read(example):
    if example.image is None:
        phrases = map(str.split, example.input.partition(".")[0].split(", "))
        return [
            {"y": ORDER[y], "x": ORDER[x], "area": ORDER[size], "colour": colour, "shape": shape}
            for y, x, size, colour, shape in phrases
        ]
    pixels = np.asarray(example.image).astype(int)
    labels, _ = ndimage.label(np.ptp(pixels, axis=2) > 30)
    objects = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        mask = labels[box] == label
        objects.append(
            {
                "y": (box[0].start + box[0].stop) / 2,
                "x": (box[1].start + box[1].stop) / 2,
                "area": mask.sum(),
                "box": box,
                "colour": min(COLOURS, key=lambda name: np.abs(pixels[box][mask][0] - COLOURS[name]).sum()),
                "shape": "square" if mask.mean() > 0.95 else "circle" if mask.mean() > 0.67 else "triangle",
            }
        )
    return sorted(objects, key=lambda each: each["x"])


def look_up(objects, attribute, pick):
    end, measure = PICKS[pick]
    best = end(each[measure] for each in objects)
    [found] = [each for each in objects if each[measure] == best]
    return found[attribute]


def spread(counts):
    return max(counts.values()) - min(counts.values())


@pytest.mark.parametrize("objects", [2, 3])
@pytest.mark.parametrize("answers", ["words", "symbols"])
@pytest.mark.parametrize("scenes", ["drawn", "described"])
def test_outputs_are_what_the_scene_shows(scenes, answers, objects):
    picks = set()
    for seed in range(8):
        episode = iv.controlled(0.5, seed=seed, queries=5, scenes=scenes, answers=answers, objects=objects, size=128)
        for example in everything(episode):
            rule, seen = episode.rules[rule_index(example)], read(example)
            assert len(seen) == objects
            assert example.output == episode.permutation[look_up(seen, rule.attribute, rule.pick)]
            assert episode.rule_of(example) == rule
            picks.add(rule.pick)
    assert picks == set(PICKS)


@pytest.mark.parametrize("objects", [2, 3])
def test_a_picture_agrees_with_its_description_however_it_is_measured(objects):
    drawn, told = iv.controlled(0.5, queries=30, objects=objects, size=128), described(0.5, queries=30, objects=objects)
    for picture, text in zip(everything(drawn), everything(told), strict=True):
        seen, said = read(picture), read(text)
        assert [(each["colour"], each["shape"]) for each in seen] == [(each["colour"], each["shape"]) for each in said]
        for (a, said_a), (b, said_b) in itertools.permutations(zip(seen, said, strict=True), 2):
            if said_a["y"] < said_b["y"]:
                assert a["box"][0].start < b["box"][0].start and a["box"][0].stop < b["box"][0].stop
            if said_a["area"] < said_b["area"]:
                assert a["area"] < b["area"]
                assert all(p.stop - p.start < q.stop - q.start for p, q in zip(a["box"], b["box"], strict=True))


@pytest.mark.parametrize("alpha", ALPHAS)
def test_the_default_episode_has_one_alpha_and_no_scene_twice(alpha):
    episode = iv.controlled(alpha, scenes="described")
    assert list(map(len, parts(episode))) == [16, 100, 100, 100, 100]
    for part in parts(episode):
        assert sum(cue(example)[0] for example in part) == alpha * len(part)
        assert {cue(example)[1] for example in part} == {1, 2}
    assert len({example.input.partition(".")[0] for example in everything(episode)}) == 416


def test_no_picture_appears_twice():
    assert len(set(map(group_key, everything(iv.controlled(0.5, size=128))))) == 416


def test_alpha_is_rounded_to_whole_examples():
    assert [sum(cue(example)[0] for example in part) for part in parts(described(0.3))] == [5, 4, 4, 4, 4]


@pytest.mark.parametrize("rules", [2, 3, 4])
@pytest.mark.parametrize("alpha", ALPHAS)
def test_demonstrations_cover_the_queries_and_answers_are_balanced(alpha, rules):
    for seed in range(6):
        episode = described(alpha, seed=seed, rules=rules, shots=24 if rules == 4 else 16, queries=37)
        assert len(set(episode.rules)) == rules
        for feature in (rule_index, lambda example: example.output):
            assert set(map(feature, episode.demos)) == set(map(feature, episode.queries))
        for part, (index, rule) in itertools.product(parts(episode), enumerate(episode.rules)):
            counts = Counter({look_up(read(e), rule.attribute, rule.pick): 0 for e in episode.queries})
            counts.update(example.output for example in part if rule_index(example) == index)
            assert len(counts) == 3 and spread(counts) <= 1


@pytest.mark.parametrize(("objects", "rules", "shots"), [(2, 3, 16), (3, 3, 16), (2, 4, 24)])
@pytest.mark.parametrize("alpha", ALPHAS)
def test_only_the_true_rules_explain_the_demonstrations(alpha, objects, rules, shots):
    for seed in range(4):
        episode = described(alpha, seed=seed, answers="symbols", objects=objects, rules=rules, shots=shots, queries=5)
        library = [(rule.attribute, rule.pick) for rule in episode.rules]
        fitting = {}
        for index in sorted(set(map(rule_index, episode.demos))):
            shown = [demo for demo in episode.demos if rule_index(demo) == index]
            rivals = itertools.product(("colour", "shape"), PICKS) if len(shown) > 1 else library
            fitting[index] = [(rival, {(look_up(read(d), *rival), d.output) for d in shown}) for rival in rivals]
        explanations = []
        for reading in itertools.product(*fitting.values()):
            pairs = set().union(*(pairs for _, pairs in reading))
            if len(pairs) == len(dict(pairs)) == len({symbol for _, symbol in pairs}):
                explanations.append([rival for rival, _ in reading])
        assert explanations == [[library[index] for index in fitting]]


def test_attributes_relations_and_cues_vary_independently():
    rows = []
    for seed in range(8):
        episode = described(0.5, seed=seed, queries=150, objects=3)
        place = {word: index for index, word in enumerate(episode.permutation)}  # episodes differ in their colours
        for query in episode.queries:
            facts = [(place[each["colour"]], each["shape"], each["y"], each["area"]) for each in read(query)]
            rows.append([*cue(query), *itertools.chain(*facts)])
    names = ["gate", "selector", *(["colour", "shape", "y", "area"] * 3)]
    for (name, first), (other, second) in itertools.combinations(zip(names, zip(*rows, strict=True), strict=True), 2):
        if name != other or name not in ("y", "area"):  # two objects never share a row or a size
            joint = Counter(zip(first, second, strict=True))
            expected = len(rows) / (len(set(first)) * len(set(second)))
            assert all(abs(joint[cell] / expected - 1) < 0.2 for cell in itertools.product(set(first), set(second)))


def test_a_wrong_rule_of_the_library_scores_at_chance():
    for seed in range(4):
        episode = described(0, seed=seed, queries=100)
        [twin] = [rule for rule in episode.rules[1:] if rule.attribute == episode.rules[0].attribute]
        agreement = np.mean([look_up(read(q), twin.attribute, twin.pick) == q.output for q in episode.queries])
        assert agreement == pytest.approx(1 / 3, abs=0.08)


def test_alpha_changes_only_the_gates_of_the_queries():
    episodes = [iv.controlled(alpha, seed=3, queries=8, answers="symbols", size=128) for alpha in ALPHAS]
    for lower, higher in itertools.pairwise(episodes):
        assert (lower.rules, lower.permutation) == (higher.rules, higher.permutation)
        for before, after in zip(lower.queries, higher.queries, strict=True):
            assert before.image == after.image
            assert cue(before)[1] == cue(after)[1] and cue(before)[0] <= cue(after)[0]


def test_shots_and_symbols_leave_the_queries_alone():
    inputs = [query.input for query in described(0.5).queries]
    assert [query.input for query in described(0.5, shots=24, answers="symbols").queries] == inputs


def test_each_seed_has_its_own_rules_and_symbols():
    episodes = [described(0, seed=seed, answers="symbols", queries=5) for seed in range(20)]
    assert len({episode.rules for episode in episodes}) > 15
    assert {episode.rules[0].attribute for episode in episodes} == {"colour", "shape"}
    assert len({episode.permutation["circle"] for episode in episodes}) > 8
    assert all(len(set(episode.permutation.values()) & set(SYMBOLS)) == 6 for episode in episodes)
    assert all(word == output for word, output in described(0).permutation.items())


def test_another_process_makes_the_same_episode():
    code = (
        "import interv as iv; from interv.tasks.splits import group_key\n"
        "e = iv.controlled(0.25, seed=7, queries=5, answers='symbols', size=128)\n"
        "result = repr((e.rules, e.permutation, [(x.input, x.output, group_key(x)) for x in e.demos + e.queries]))\n"
    )
    exec(code, here := {})
    for hash_seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONUTF8": "1"}
        printed = subprocess.check_output([sys.executable, "-c", code + "print(result)"], env=environment, text=True)
        assert printed.strip() == here["result"]


def test_the_simple_scenes_keep_their_pixels():
    pixels = b"".join(example.image.tobytes() for example in iv.scenes(24, alpha=0.5, seed=1, size=64))
    assert hashlib.sha256(pixels).hexdigest()[:16] == "1967b3251db51c7f"


def test_an_episode_is_frozen_and_says_what_it_is():
    episode = described(0.5)
    assert isinstance(episode, iv.Splits)
    assert "α = 0.5" in repr(episode) and f"of the {episode.rules[2].pick} object" in repr(episode)
    with pytest.raises(FrozenInstanceError):
        episode.alpha = 1
    with pytest.raises(iv.IntervError, match="none of this episode's cues"):
        episode.rule_of(iv.Example("hot", "cold"))


@pytest.mark.parametrize(
    ("alpha", "options", "message"),
    [
        (50, {}, "fraction from 0 to 1"),
        (float("nan"), {}, "fraction from 0 to 1"),
        ("0.5", {}, "fraction from 0 to 1"),
        (0.01, {}, "0 for the selected ones.*more shots"),
        (0.99, {}, "0 for the shared rule"),
        (0.2, {}, "3 for the selected ones"),
        (0, {"shots": 2}, "every answer"),
        (1, {"shots": 5}, "every answer"),
        (0.25, {"rules": 4}, "16 demonstrations cannot tell the rules apart"),
        (0, {"queries": 4}, "queries is a whole number from 5"),
        (0, {"queries": 250}, "fewer queries, or objects=3"),
        (0, {"seed": None}, "seed is a whole number"),
        (0, {"size": 32}, "size is a whole number from 128"),
        (0, {"answers": "letters"}, "'words', 'symbols'"),
        (0, {"scenes": "text"}, "'drawn', 'described'"),
        (0, {"objects": 4}, "one of: 2, 3"),
        (0, {"rules": 5}, "one of: 2, 3, 4"),
    ],
)
def test_impossible_episodes_are_refused(alpha, options, message):
    with pytest.raises(iv.IntervError, match=message):
        described(alpha, **options)


@pytest.mark.real
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def test_symbols_are_single_tokens(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    assert {len(tokenizer.tokenize(lead + symbol)) for symbol in SYMBOLS for lead in ("", " ")} == {1}


@pytest.mark.parametrize(("family", "scenes"), [("llama", "described"), ("idefics3", "drawn")])
def test_diagnose_takes_an_episode_as_it_is(family, scenes, tmp_path):
    episode = iv.controlled(0.5, shots=8, queries=5, scenes=scenes, size=128)
    report = iv.diagnose(*zoo.build(family), episode, counterfactuals=1, scoring="options", progress=False)
    assert parts(report.splits) == parts(episode)
    assert (report.task, report.settings.shots, report.settings.queries) == (episode.name, 8, 5)
    assert set(report.format.options) == set(episode.permutation)
    report.save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["splits"]
    assert [row["input"] for row in saved["test"]] == [query.input for query in episode.test]


def test_diagnosing_a_task_and_its_splits_is_the_same():
    loaded, task, options = zoo.build("llama"), zoo.task("llama", 24), {"counterfactuals": 1, "progress": False}
    whole = iv.diagnose(*loaded, task, shots=4, queries=5, protocol="paper", **options)
    ready = iv.diagnose(*loaded, iv.split(task, shots=4, queries=5), protocol="paper", **options)
    assert (ready.settings, ready.predictions) == (whole.settings, whole.predictions)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: {"test": [*s.test, s.demos[0]]}, "in test, and its input is in demos"),
        (lambda s: {"test": [*s.test, replace(s.predictor[0], input=s.predictor[0].input.upper())]}, "in predictor"),
        (lambda s: {"validation": []}, "validation split has 0 distinct"),
        (lambda s: {"test": s.test[:2] * 3}, "test split has 2 distinct"),
        (lambda s: {"demos": s.demos[:1]}, "at least 2 demonstrations"),
        (lambda s: {"test": [replace(s.test[0], output=" "), *s.test[1:]]}, "empty output"),
        (lambda s: {"estimation": [query.input for query in s.estimation]}, "made of iv.Example"),
    ],
)
def test_unusable_splits_are_refused_before_the_model_runs(spoil, message):
    model, tokenizer = zoo.build("llama")
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))
    splits = iv.split(zoo.task("llama"), shots=4, queries=5)
    with pytest.raises(iv.IntervError, match=message):
        iv.diagnose(model, tokenizer, replace(splits, **spoil(splits)), progress=False)


def test_a_copied_picture_in_two_splits_is_refused():
    episode = iv.controlled(0, queries=5, size=128)
    copy = iv.Example("another question", "red", episode.validation[0].image.copy())
    with pytest.raises(iv.IntervError, match="its image is in validation"):
        iv.diagnose(*zoo.build("idefics3"), replace(episode, test=[*episode.test, copy]))


def test_ready_splits_take_no_other_demonstrations():
    episode = described(0)
    with pytest.raises(iv.IntervError, match="Leave out demos="):
        iv.diagnose(*zoo.build("llama"), episode, demos=episode.demos)
