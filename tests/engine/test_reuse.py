"""The work that the packed engine saves, counted, and that saving it changes no result."""

from dataclasses import replace

import pytest
import torch

import interv as iv
from interv.engine import features, packed
from interv.tasks.metrics import EXACT
from tests import zoo
from tests.engine.cases import built, close, edits, engine, static, watching

LAST = [iv.Site("resid", 2)]


def rows(calls):
    return sum(call.shape[-2] for call in calls)


@pytest.mark.parametrize("family", zoo.VISION)
def test_an_image_is_encoded_once_per_content(family):
    (model, processor), task = built(family), zoo.task(family, 5)
    copies = [replace(example, input="again", image=example.image.copy()) for example in task]
    with watching(model.model.vision_tower if "llava" in family else model.model.vision_model) as calls:
        iv.trace(model, processor, task[:3], [*task[3:], *copies], counterfactuals=3, batch_tokens=60)
    assert sum(map(len, calls)) == 5 * (3 if family == "llava_next" else 1)  # the whole view and two tiles


def test_evicted_images_are_encoded_again(monkeypatch):
    runner = engine(*built("idefics3"))
    prompts = runner.prompter.prompts([], zoo.task("idefics3", 4))
    monkeypatch.setattr(features, "MEMORY", 4 * zoo.WIDTH * 4)  # one image
    first = runner.states(prompts, LAST)
    with watching(built("idefics3")[0].model.vision_model) as calls:
        close(runner.states(prompts, LAST), first)
    assert sum(map(len, calls)) == 3


def test_the_prefix_runs_once_and_nothing_runs_past_the_deepest_site():
    (model, tokenizer), task = built("llama"), zoo.task("llama")
    runner = engine(model, tokenizer, batch_tokens=30)
    prompts = runner.prompter.prompts(task[:8], task[8:14])
    shared = len(tokenizer(runner.prompter.text(task[:8], task[8]).rpartition("Q:")[0] + "Q:").input_ids)
    _, middle, top = model.model.layers
    with watching(middle.mlp) as reached, watching(top.mlp) as beyond, watching(model.lm_head) as head:
        runner.states(prompts, [iv.Site("mlp", 1)])
    assert rows(reached) == shared + sum(len(prompt.ids) - shared for prompt in prompts)
    assert not beyond and not head


def test_each_further_edit_costs_one_token_a_query_from_its_own_layer():
    (model, tokenizer), queries = built("llama"), zoo.task("llama", 5)

    def cost(count):
        with watching(model.model.layers[0].mlp) as below, watching(model.model.layers[1].mlp) as at:
            iv.sweep(model, tokenizer, queries, [static(model, iv.Site("attn", 1))] * count)
        return torch.tensor([rows(below), rows(at)])

    assert (cost(4) - cost(1)).tolist() == [0, 3 * 5]


@pytest.mark.parametrize("retained", [False, True])
@pytest.mark.parametrize("family", ["mistral", "gpt2", "idefics2"])
def test_queries_a_b_a_equal_fresh_runs(family, retained):
    (model, processor), task = built(family), zoo.task(family)
    runner, candidates = engine(model, processor, batch_tokens=50), edits(model)
    a, b = (runner.prompter.prompts(task[:2], queries) for queries in (task[2:5], task[5:8]))
    if retained:
        runner.retain(a, LAST)
        runner.retain(b, LAST)

    def results(runner, prompts, chosen):
        graded = runner.grade(prompts, chosen, EXACT)
        return runner.answer(prompts, chosen), (graded.logprob, runner.states(prompts, iv.sites(model), chosen[1]))

    for prompts, chosen in [(a, candidates[:4]), (b, candidates[-3:]), (a, candidates[-3:]), (a, candidates[:4])]:
        ours, fresh = (results(each, prompts, chosen) for each in (runner, engine(model, processor)))
        assert ours[0] == fresh[0]
        close(ours[1], fresh[1])


@pytest.mark.parametrize("fits", [True, False])
def test_retained_prompts_are_not_run_again_if_they_fit(monkeypatch, fits):
    model, tokenizer = built("llama")
    runner = engine(model, tokenizer)
    prompts = runner.prompter.prompts([], zoo.task("llama", 4))
    monkeypatch.setattr(packed, "_RETAINED_BYTES", 2**30 * fits)
    runner.retain(prompts, LAST)
    runner.states(prompts, LAST)
    with watching(model.model.layers[0].mlp) as calls:
        runner.score(prompts, [static(model, iv.Site("mlp", 1))], [[[40]]] * 4)
    assert (rows(calls) == 0) == fits


def test_a_retained_list_that_changes_is_not_answered_from_memory():
    runner = engine(*built("llama"))
    prompts = runner.prompter.prompts([], zoo.task("llama", 4))
    runner.retain(prompts, LAST)
    before = runner.states(prompts, LAST)[LAST[0]]
    prompts.reverse()
    close(runner.states(prompts, LAST)[LAST[0]], before.flip(0))
