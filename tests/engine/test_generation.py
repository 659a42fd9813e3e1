from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import interv as iv
from interv.tasks.metrics import METRICS
from tests import zoo
from tests.engine.cases import NEW_TOKENS, built, close, edited, edits, engine, static, watching


def generated(model, processor, queries, edit, demos=()):
    batch = iv.prepare(model, processor, queries, demos=demos)
    with edited(model, edit):
        rows = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)[:, batch["input_ids"].shape[1] :]
    tokenizer = getattr(processor, "tokenizer", processor)
    ends = ["\n"] if processor is tokenizer else ["<end_of_utterance>"]
    texts = [tokenizer.decode(row) for row in rows]
    for end in (*ends, "</s>"):
        texts = [text.partition(end)[0] for text in texts]
    for special in tokenizer.get_added_vocab():
        texts = [text.replace(special, "") for text in texts]
    return [text.strip() for text in texts]


def scripted(text):
    """A model that follows each token of `text` with the next, whatever came before."""
    model, tokenizer = zoo.build("llama")
    ids = tokenizer(text, add_special_tokens=False).input_ids
    assert len(set(ids)) == len(ids)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(float("norm" in name))
        for index, (token, following) in enumerate(pairwise(ids)):
            model.model.embed_tokens.weight[token, index] = model.lm_head.weight[following, index] = 1
    return model, tokenizer


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_answers_equal_the_models_own_generate(family):
    (model, processor), task = built(family), zoo.task(family)
    demos, queries, candidates = task[:1], task[1:4], edits(model)
    expected = [generated(model, processor, queries, edit, demos) for edit in candidates]
    assert len(set(map(tuple, expected))) > len(candidates) // 2
    for options in ({}, {"batch_tokens": 6}, {"fast": False}):
        runner = engine(model, processor, **options)
        assert runner.answer(runner.prompter.prompts(demos, queries), candidates) == expected
    options = {"intervention": candidates[-2], "demos": demos, "max_new_tokens": NEW_TOKENS}
    assert iv.predict(model, processor, queries, **options) == expected[-2]


@pytest.mark.parametrize("metric", ["exact", "loose"])
@pytest.mark.parametrize(("family", "fast"), [("mistral", True), ("idefics3", True), ("gpt2", False)])
def test_grading_equals_marking_the_answers(family, fast, metric):
    (model, processor), metric = built(family), METRICS[metric]
    runner, task = engine(model, processor, fast=fast), zoo.task(family, 8)
    candidates = [None, *(static(model, iv.Site("mlp", 2), at=at) for at in ("last", "answer", "generated"))]
    answers = runner.answer(runner.prompter.prompts([], task), candidates)
    queries = [
        replace(query, output=answers[i % 4][i] or "x", answers=(answers[0][i][:-1] or "x", answers[1][i] + "s"))
        for i, query in enumerate(task)
    ]
    graded = runner.grade(runner.prompter.prompts([], queries), candidates, metric)
    assert graded.correct.tolist() == [list(map(metric.correct, row, queries)) for row in answers]
    assert 8 <= graded.correct.sum() < 32
    close(graded.logprob, iv.sweep(model, processor, queries, candidates).logprob)


def test_grading_abandons_a_wrong_answer_at_once():
    model, tokenizer = scripted(": red green blue\n")
    runner = engine(model, tokenizer)
    for gold, steps, right in [("cold", 1, False), ("red up", 2, False), ("red green blue", 4, True)]:
        with watching(model.lm_head) as calls:
            graded = runner.grade(runner.prompter.prompts([], [iv.Example("a", gold)]), [None], METRICS["exact"])
        assert (len(calls), graded.correct.item()) == (steps, right)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("script", "options", "answer"),
    [
        (": red up\n cold", {}, "red up"),
        (": red</s> cold", {}, "red"),
        (":</s> cold", {}, ""),
        (": red up cold", {"max_new_tokens": 2}, "red up"),
        (": red up cold", {"max_new_tokens": 1}, "red"),
        (": red\n up\n\n cold", {"demos": [iv.Example("a", "b\nc")]}, "red\n up"),
        (": red<end_of_utterance> cold", {"template": "chat"}, "red"),
        (": red<end_of_utterance> cold", {"template": "{input}: {output}<end_of_utterance>\n"}, "red"),
        (": red;! cold", {"template": "{input}: {output};!"}, "red"),
    ],
)
def test_an_answer_ends_where_the_template_says(script, options, answer, fast):
    idle = iv.Static({iv.Site("resid", 0): torch.zeros(zoo.WIDTH)}, at="generated")
    assert iv.predict(*scripted(script), ["a", "b c"], intervention=idle, fast=fast, **options) == [answer] * 2


def test_a_chat_without_an_end_token_stops_at_the_next_turn():
    model, tokenizer = scripted("> redUSER: cold")
    tokenizer.chat_template = "{% for m in messages %}{{ 'USER:' if m.role == 'user' else '>' }} {{ m.content }}"
    tokenizer.chat_template += "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    assert iv.predict(model, tokenizer, ["a"], template="chat") == ["red"]


@pytest.mark.parametrize("fast", [True, False])
def test_a_checkpoints_generation_settings_do_not_bend_the_answer(fast):
    model, tokenizer = scripted(": red up</s> cold")
    red, up = tokenizer(" red up").input_ids[1:]
    settings = {"do_sample": True, "temperature": 50.0, "min_new_tokens": 9, "suppress_tokens": [red]}
    model.generation_config.update(**settings, bad_words_ids=[[up]], num_return_sequences=2)
    before = model.generation_config.to_dict()
    assert iv.predict(model, tokenizer, ["a"], fast=fast) == ["red up"]
    assert model.generation_config.to_dict() == before


@pytest.mark.parametrize("fast", [True, False])
def test_a_prompt_at_the_end_of_the_window_does_not_cut_its_neighbours_short(fast):
    model, tokenizer = zoo.build("gpt2", max_position_embeddings=24)
    queries = ["hot", "hot" + " up" * 13, "big", "old up"]
    alone = [iv.predict(model, tokenizer, [query], max_new_tokens=6)[0] for query in queries]
    assert iv.predict(model, tokenizer, queries, max_new_tokens=6, fast=fast) == alone


def test_an_edits_stored_format_is_used_unless_overridden():
    model, tokenizer = scripted("= red up\n")
    edit = iv.Static({iv.Site("resid", 0): torch.zeros(zoo.WIDTH)})
    edit.format = iv.PromptFormat(template="{input}= {output}\n", max_new_tokens=1)
    assert iv.predict(model, tokenizer, ["a"], intervention=edit) == ["red"]
    assert iv.predict(model, tokenizer, ["a"], intervention=edit, max_new_tokens=5) == ["red up"]
    assert tokenizer.decode(iv.prepare(model, tokenizer, ["a"], intervention=edit)["input_ids"][0]) == "<s>a="
    assert iv.predict(model, tokenizer, []) == []


@pytest.mark.parametrize("function", [iv.predict, iv.prepare])
def test_bad_requests_are_refused(function):
    with pytest.raises(iv.IntervError, match=r"iv\.load"):
        function(*built("llama"), ["a"], intervention="edit.safetensors")
    with pytest.raises(iv.IntervError, match="without an output"):
        function(*built("llama"), ["a"], demos=["hot"])


def test_a_template_that_would_cut_answers_like_the_demonstrations_is_refused():
    with pytest.raises(iv.IntervError, match="ends an answer"):
        iv.predict(*built("llama"), ["e"], demos=[iv.Example("pi", "3.14")], template="{input}={output}.")
