"""A routing change is planted in a model's traces, and the fit has to find it."""

import random
from dataclasses import replace

import pytest
import torch

import interv as iv
from interv.theory.diagnostics import r_squared
from interv.theory.fitting import Fitter, Recipe
from interv.theory.routing import Projections
from tests import zoo
from tests.engine.cases import built, close, engine, routing

SITE, READS, Q = iv.Site("attn_logits", 1), iv.Site("resid", 0), iv.Site("q", 1)
FITTED, HELD_OUT = 160, 40


@pytest.fixture(scope="module")
def planted():
    (model, tokenizer), rng = built("llama"), random.Random(0)
    queries = [" ".join(rng.choices(zoo.WORDS, k=rng.randint(4, 9))) for _ in range(FITTED + HELD_OUT)]
    truth = routing(model, 1, reads=READS, seed=3)
    truth.weight_0 *= 0.3
    truth.bias_0.fill_(1)
    traces = iv.trace(model, tokenizer, zoo.task("llama", 2), queries, sites=[SITE, READS, Q], counterfactuals=0)
    batch = iv.prepare(model, tokenizer, queries)

    def run(edit):
        with iv.intervene(model, edit), iv.record(model, SITE) as states, torch.no_grad():
            outputs = model(**batch).logits[:, -1]
        return states[SITE] * batch["attention_mask"][:, None], outputs

    traces = replace(traces, explicit={SITE: run(truth)[0]})
    runner = engine(model, tokenizer)
    keys = runner.keys(runner.prompter.prompts([], list(map(iv.Example, queries))), [1])[1]
    layer = Projections.of(traces.zero_shot[Q], keys, traces.own_keys, estimation=slice(FITTED // 2), seed=0)
    sizes = {"estimation": FITTED // 2, "predictor": FITTED // 2}
    return truth, run, Fitter(traces, **sizes, seed=0, edited_states=None, projections={1: layer})


def test_the_fit_finds_a_planted_change(planted):
    truth, run, fitter = planted
    edit = fitter.build(Recipe((SITE,), "total", "ridge", rank=2))
    unedited = run(fitter.build(Recipe((SITE,), "total", "ridge", rank=2, scale=0)))
    for ours, theirs, before in zip(run(edit), run(truth), unedited, strict=True):
        assert r_squared(theirs[FITTED:], ours[FITTED:], before[FITTED:]) > 0.9
    for name in ("key", "heads"):  # terms can mix, so it is their span that is determined
        found, true = (torch.linalg.qr(getattr(each.factors[SITE], name).T).Q for each in (edit, truth))
        assert torch.linalg.svdvals(found.T @ true).min() > 0.9


def test_noise_is_not_fitted(planted):
    _truth, run, fitter = planted
    noise = torch.randn(fitter.traces.explicit[SITE].shape, generator=torch.Generator().manual_seed(0))
    traces = replace(fitter.traces, explicit={SITE: fitter.traces.zero_shot[SITE] + noise})
    other = Fitter(traces, estimation=80, predictor=80, seed=0, edited_states=None, projections=fitter.projections)
    moved = run(other.build(Recipe((SITE,), "total", "ridge", rank=2)))[0] - traces.zero_shot[SITE]
    assert moved[FITTED:].square().mean() < 0.02


@pytest.mark.parametrize("family", ["gpt2", "idefics3"])
def test_keys_are_the_same_on_both_paths(family):
    (model, processor), task = built(family), zoo.task(family, 5)
    runners = [engine(model, processor, **options) for options in ({"batch_tokens": 30}, {"fast": False})]
    fast, plain = (runner.keys(runner.prompter.prompts([], task), [0, 2]) for runner in runners)
    close(fast, plain)
    assert fast[2].abs().sum() > 0


def test_routing_has_no_more_parameters_than_the_conditional_edit():
    report = iv.diagnose(*built("llama"), zoo.task("llama", 44), shots=4, queries=10, protocol="paper", progress=False)
    assert 0.5 < report.families["routing"].cost.bytes / report.families["local_conditional"].cost.bytes <= 1
