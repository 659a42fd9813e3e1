from dataclasses import replace

import pytest
import torch

import interv as iv
from interv.tasks.metrics import EXACT
from tests import zoo
from tests.engine.cases import HEADS, KINDS, built, close, edits, engine, forced_logprob, static


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_a_sweep_equals_one_forward_pass_for_each_edit_and_query(family):
    (model, processor), queries = built(family), zoo.task(family, 3)
    candidates = edits(model) + [static(model, iv.Site("resid", 0), at="image")] * (family in zoo.VISION)
    tokenizer = getattr(processor, "tokenizer", processor)
    cases = [(iv.prepare(model, processor, [q]), tokenizer(" " + q.output).input_ids[1:2]) for q in queries]
    expected = torch.tensor([[forced_logprob(model, b, edit, first) for b, first in cases] for edit in candidates])
    for options in ({}, {"batch_tokens": 1}, {"batch_tokens": 45}, {"fast": False}):
        close(iv.sweep(model, processor, queries, candidates, **options).logprob, expected)
    for edit, row in zip(candidates[1:], expected[1:], strict=True):
        assert ((row - expected[0]).abs().max() > 1e-3) == (edit.at != "generated")


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_answers_of_several_tokens_equal_teacher_forcing(family):
    (model, processor), task = built(family), zoo.task(family)
    demos, queries, candidates = task[:1], task[1:3], edits(model)
    answers = [[[40], [41, 42, 43], [41, 44]], [[50, 51, 52, 53, 54, 55, 56, 57, 58]]]
    expected = torch.full((len(candidates), 2, 3), -torch.inf)
    for row, query in enumerate(queries):
        batch = iv.prepare(model, processor, [query], demos=demos)
        for column, answer in enumerate(answers[row]):
            expected[:, row, column] = torch.stack([forced_logprob(model, batch, e, answer) for e in candidates])
    for options in ({}, {"batch_tokens": 9}, {"fast": False}):
        runner = engine(model, processor, **options)
        close(runner.score(runner.prompter.prompts(demos, queries), candidates, answers), expected)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("options", "ending"), [(("red", "bluish", "old up", "red"), ""), (("red", "red up", "redish"), "\n")]
)
def test_the_likeliest_whole_option_is_chosen(options, ending, fast):
    model, tokenizer = built("llama")
    distinct, candidates = list(dict.fromkeys(options)), edits(model)[:3]
    queries = [replace(query, output=options[1], options=options) for query in zoo.task("llama", 4)]
    ids = [tokenizer(f" {option}{ending}").input_ids[1:] for option in distinct]
    batches = [iv.prepare(model, tokenizer, [query]) for query in queries]
    scores = torch.tensor([[[forced_logprob(model, b, e, i) for i in ids] for b in batches] for e in candidates])
    runner = engine(model, tokenizer, fast=fast)
    graded = runner.grade(runner.prompter.prompts([], queries), candidates, EXACT)
    close(graded.logprob, scores.log_softmax(dim=2)[:, :, 1])
    assert torch.equal(graded.correct, scores.argmax(dim=2) == 1)
    inputs = [query.input for query in queries]
    chosen = iv.predict(model, tokenizer, inputs, options=options, intervention=candidates[1], fast=fast)
    assert chosen == [distinct[index] for index in scores[1].argmax(dim=1)]


@pytest.mark.parametrize("family", ["mistral", "gpt2", "idefics3"])
def test_edited_states_match_the_plain_computation(family):
    model, processor = built(family)
    fast, plain = (engine(model, processor, fast=flag) for flag in (True, False))
    prompts = fast.prompter.prompts([], zoo.task(family, 3))
    for edit in edits(model):
        for sites in ([*iv.sites(model, *KINDS), *HEADS], [iv.Site("mlp", 0)]):
            if edit is None or edit.at != "generated":
                close(fast.states(prompts, sites, edit), plain.states(prompts, sites, edit))
            else:
                with pytest.raises(iv.IntervError, match="never reaches"):
                    fast.states(prompts, sites, edit)


def test_bad_requests_are_refused():
    (model, tokenizer), queries, site = built("llama"), zoo.task("llama", 2), iv.Site("resid", 1)
    formats = [static(model, site), static(model, site)]
    formats[0].format, formats[1].format = iv.PromptFormat(), iv.PromptFormat(template="chat")
    for asked, candidates, message in [
        (queries, [], "no interventions"),
        (["unlabelled"], [None], "no output"),
        (queries, [iv.Static({site: torch.ones(3)})], "width"),
        (queries, [iv.Static({site: torch.ones(3, zoo.WIDTH)})], "and 3 values"),
        (queries, [iv.Static({site: torch.ones(len(queries), 1, zoo.WIDTH)})], "one particular batch"),
        (queries, [static(model, site, at="image")], "selected no token"),
        (queries, formats, "different prompts"),
    ]:
        with pytest.raises(iv.IntervError, match=message):
            iv.sweep(model, tokenizer, asked, candidates)
    with pytest.raises(iv.IntervError, match="does not predict next tokens"):
        iv.sweep(*built("bert"), queries, [None])
    with pytest.raises(iv.IntervError, match="all or none"):
        iv.predict(model, tokenizer, ["a", iv.Example("b", options=("c", "d"))])
    runner = engine(model, tokenizer, options=("yes", "no"))
    with pytest.raises(iv.IntervError, match="not among its options"):
        runner.grade(runner.prompter.prompts([], queries), [None], EXACT)
