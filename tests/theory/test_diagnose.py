"""Whole diagnoses, checked against the public functions on the plain path."""

import math
import statistics
from dataclasses import replace

import pytest
import torch

import interv as iv
from interv.tasks.splits import halves
from interv.theory.search import FAMILIES
from tests import planted, zoo
from tests.study import cases

SMALL = {"shots": 4, "queries": 12, "counterfactuals": 2, "progress": False}


@pytest.fixture(scope="module")
def loaded():
    return planted.build()


@pytest.fixture(scope="module")
def report(loaded):
    return iv.diagnose(*loaded, planted.task(), **SMALL)


def test_it_finds_the_planted_answer(report):
    assert (report.accuracy["zero_shot"].value, report.accuracy["explicit"].value) == (0, 1)
    assert (report.recommendation.family, report.recommendation.recovery) == ("local_static", 1)
    assert report.families["local_static"].recipe.contrast == "total"
    assert (report.intervention.at, report.intervention.follow_up) == ("last", None)
    assert report.controls["oracle"].recovery == 1 and report.controls["random"].recovery < 0.5


def test_a_follow_up_gets_the_credit_for_ending_an_answer():
    report = iv.diagnose(*planted.build(talkative=True), planted.task(), **SMALL)
    assert report.recommendation.recovery == report.controls["follow_up_alone"].recovery == 1
    assert report.controls["edit_alone"].recovery < 0.5
    assert report.g_add > report.fit_add - 0.5
    assert "The follow-up alone does about as well" in " ".join(str(report).split())


def test_kappa_counts_every_site_that_works_alone(report):
    working = [row.site for row in report.diagnostics if row.static_recovery == 1 and row.site.kind != "resid"]
    assert len(working) >= 2 and all(report.support[site] == 1 for site in working)
    assert report.kappa >= math.log(len(working)) / math.log(2 * zoo.LAYERS) - 1e-6


def test_overflow_is_named_as_the_cause():
    model, tokenizer = planted.build()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    with pytest.raises(iv.IntervError, match=r"overflow in torch\.float16"):
        iv.diagnose(model.half(), tokenizer, planted.task(), **SMALL)


def test_the_papers_protocol_abstains_where_the_mapping_holds_nothing(loaded):
    report = iv.diagnose(*loaded, planted.task(), protocol="paper", **SMALL)
    assert (report.recommendation.family, report.recommendation.reason) == ("explicit", "missed_target")
    assert report.intervention is None
    assert {family.recipe.contrast for family in report.families.values()} == {"mapping"}
    assert report.families["local_conditional"].recipe.predictor == "mlp"


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_reported_answers_are_the_saved_edits_on_the_plain_path(family, tmp_path):
    model, processor = zoo.build(family)
    report = iv.diagnose(model, processor, zoo.task(family, 24), **SMALL)
    assert report.recommendation.reason == "no_gain"
    test, expected = report.splits.test, report.predictions
    assert iv.predict(model, processor, test, demos=report.splits.demos, fast=False) == expected["explicit"]
    for name in FAMILIES:
        report.families[name].intervention.save(tmp_path / name)
        assert iv.predict(model, processor, test, intervention=iv.load(tmp_path / name), fast=False) == expected[name]
    assert any(expected[name] != expected["zero_shot"] for name in FAMILIES)


def test_the_test_split_chooses_nothing(loaded, report):
    held = set(report.splits.test)
    spoilt = [replace(example, output=zoo.WORDS[0]) if example in held else example for example in planted.task()]
    other = iv.diagnose(*loaded, spoilt, demos=report.splits.demos, **SMALL)
    assert [query.input for query in other.splits.queries] == [query.input for query in report.splits.queries]
    assert other.accuracy["explicit"].value < 0.6
    assert other.recommendation.family == report.recommendation.family
    assert other.diagnostics == report.diagnostics
    for name in FAMILIES:
        assert other.families[name].recipe == report.families[name].recipe


def test_the_confirming_queries_choose_no_recipe(loaded, report):
    searched, confirming = halves(report.splits.validation)
    spoilt = [replace(query, output="cold") if query in confirming else query for query in report.splits.validation]
    other = iv.diagnose(*loaded, replace(report.splits, validation=spoilt), **SMALL)
    assert (len(searched), other.confirming_queries) == (6, 6)
    assert [each.recipe for each in other.families.values()] == [each.recipe for each in report.families.values()]
    static = other.families["local_static"]
    assert (static.searched_recovery, static.confirmed_recovery) == (2, 0)  # the spoilt half has no gain
    assert (other.recommendation.family, other.recommendation.reason) == ("explicit", "missed_target")


def test_the_rules_pick_is_shown_and_decides_only_without_confirmation(loaded):
    wrong = cases.rule(**dict.fromkeys(FAMILIES, 0.0))
    confirmed, alone = (iv.diagnose(*loaded, planted.task(), calibration=wrong, confirm=c, **SMALL) for c in (1, 0))
    assert (confirmed.selection.rule, confirmed.recommendation.family) == ("explicit", "local_static")
    assert (alone.recommendation.reason, alone.intervention) == ("rule", None)
    assert all("the rule abstains" in " ".join(text.split()) for text in (str(confirmed), alone.to_html()))


def test_the_oracles_recovery_is_measured_on_the_searched_queries(loaded, report):
    assert report.evidence.oracle_recovery == 1
    mapping = iv.diagnose(*loaded, planted.task(), protocol="paper", **SMALL).evidence
    assert mapping.oracle_recovery == 0 and mapping.sharedness == mapping.mapping_sharedness


def test_the_prompts_cost_is_its_cache(loaded, report):
    def size(demos):
        cache = loaded[0](**iv.prepare(*loaded, report.splits.test[:1], demos=demos), use_cache=True).past_key_values
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    assert report.prompt_bytes == size(report.splits.demos) - size([])


def test_the_seed_alone_decides(loaded, report):
    torch.manual_seed(123)
    state = torch.get_rng_state()
    again = iv.diagnose(*loaded, planted.task(), **SMALL)
    assert torch.equal(torch.get_rng_state(), state)
    for name, family in report.families.items():
        torch.testing.assert_close(again.families[name].intervention.state_dict(), family.intervention.state_dict())
    assert iv.diagnose(*loaded, planted.task(), seed=1, **SMALL).splits.demos != report.splits.demos


@pytest.mark.parametrize("kind", ["static", "conditional"])
def test_multi_site_edits_match_the_local_rank_and_norm(loaded, report, kind):
    local, multi = (report.families[f"{place}_{kind}"] for place in ("local", "multi"))
    assert len(multi.recipe.sites) > len(local.recipe.sites) == 1
    states = iv.trace(*loaded, report.splits.demos, report.splits.estimation).zero_shot
    for family in (local, multi):
        edit = family.intervention
        injected = torch.cat(list(edit.values(states.get(edit.reads)).values()), dim=-1)
        assert float(injected.square().sum(dim=-1).mean().sqrt()) == pytest.approx(local.norm, rel=1e-4)
        assert sum(map(len, getattr(edit, "bases", {}).values())) == local.rank
    assert (local.rank > 0) == (kind == "conditional")


def test_figures_equal_a_direct_calculation(loaded, report):
    splits, recipe = report.splits, report.families["local_static"].recipe
    traces = iv.trace(*loaded, splits.demos, splits.estimation, counterfactuals=2, fast=False)
    (site,) = recipe.sites
    mean = traces.change(site).mean(dim=0)
    torch.testing.assert_close(report.intervention.vectors[site], recipe.scale * mean, atol=1e-4, rtol=1e-4)
    assert len(report.diagnostics) == 2 * 3 * zoo.LAYERS
    for row in report.diagnostics:
        change = traces.change(row.site, row.contrast)
        shared = change.mean(dim=0).square().sum() / change.square().sum(dim=1).mean()
        assert row.sharedness == pytest.approx(float(shared), abs=1e-3)
        assert row.noise_floor is None


def test_fit_add_is_measured_at_the_last_block_on_validation(loaded, report):
    (model, tokenizer), splits, last = loaded, report.splits, iv.Site("resid", zoo.LAYERS - 1)
    traces = iv.trace(model, tokenizer, splits.demos, splits.validation, sites=last, fast=False)
    edit = report.families[report.strongest].intervention
    with iv.intervene(model, edit), iv.record(model, last) as states, torch.no_grad():
        model(**iv.prepare(model, tokenizer, splits.validation))
    expected = 1 - (states[last] - traces.explicit[last]).square().sum() / traces.change(last).square().sum()
    assert report.fit_add == pytest.approx(float(expected), abs=1e-3)
    assert report.g_add == pytest.approx(report.fit_add - report.families[report.strongest].validation_recovery)


def test_the_noise_floor_is_near_the_real_rounding_error(loaded):
    model = planted.build()[0].bfloat16()
    report = iv.diagnose(model, loaded[1], planted.task(), **SMALL)
    exact = planted.build()[0].bfloat16().float()
    rounded, truth = (
        iv.trace(each, loaded[1], report.splits.demos, report.splits.estimation, counterfactuals=2)
        for each in (model, exact)
    )
    ratios = []
    for row in report.diagnostics:
        ours, theirs = (each.change(row.site, row.contrast) for each in (rounded, truth))
        ratios.append(row.noise_floor / float((ours - theirs).norm() / ours.norm()))
    assert 1 / 2 < statistics.median(ratios) < 2
    assert min(ratios) > 1 / 5 and max(ratios) < 5


def test_option_scoring_is_stored_and_stated(loaded):
    report = iv.diagnose(*loaded, planted.task(), scoring="options", **SMALL)
    assert set(report.predictions["zero_shot"]) <= set(planted.MAPPING.values()) == set(report.format.options)
    assert "label set" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (planted.task(10), {}, "Too few examples"),
        ([iv.Example(str(n), "red") for n in range(50)], {}, "single distinct output"),
        ([iv.Example(f"{n}" + " up" * 300, zoo.WORDS[n % 2]) for n in range(50)], {}, "context window"),
        (zoo.task("idefics3"), {}, "only text can be read"),
        ("task.csv", {}, "Task.from_file"),
        (planted.task(), {"target": -1}, "target"),
        (planted.task(), {"target": 65}, "0.65 for 65%"),
        (planted.task(), {"queries": 8.5}, "whole number"),
        (planted.task(), {"target": float("nan")}, "target"),
        (planted.task(), {"protocol": "ours"}, "Unknown protocol"),
        (planted.task(), {"template": "{input}"}, "{output}"),
        (planted.task(), {"calibration": __file__}, "cannot be read"),
        (planted.task(), {"target": "best", "confirm": False}, "rule alone"),
        (planted.task(), {"out": __file__}, "Cannot write"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(task, options, message):
    model, tokenizer = zoo.build("llama")
    model.model.embed_tokens.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(iv.IntervError, match=message):
        iv.diagnose(model, tokenizer, task, **SMALL | options)


@pytest.mark.parametrize("calls", [1, 12, 40])
def test_an_interrupted_diagnosis_leaves_the_model_and_the_folder_alone(calls, tmp_path):
    model, tokenizer = planted.build()
    batch, countdown = iv.prepare(model, tokenizer, planted.task(3)), iter(range(calls))
    before = model(**batch).logits

    def interrupt(*_):
        if next(countdown, None) is None:
            raise KeyboardInterrupt

    with model.model.layers[-1].mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        iv.diagnose(model, tokenizer, planted.task(), out=tmp_path / "out", **SMALL)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model(**batch).logits, before)
    assert not list(tmp_path.iterdir())
