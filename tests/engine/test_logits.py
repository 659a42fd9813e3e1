from itertools import groupby

import numpy as np
import pytest
import torch

import interv as iv
from tests import zoo
from tests.engine.cases import built, close

SITES = [iv.Site("attn_logits", 2), iv.Site("attn_logits", 0, head=3), iv.Site("mlp", 1)]


@pytest.mark.parametrize("family", zoo.DECODERS)
def test_traced_logits_equal_a_record_of_each_prompt_alone(family):
    (model, processor), task = built(family), zoo.task(family, 8)
    demos, queries = task[:3], task[3:]
    runs = [{}, {"batch_tokens": 12}, {"fast": False}]
    traced = [iv.trace(model, processor, demos, queries, sites=SITES, counterfactuals=2, **each) for each in runs]

    def alone(shown, query, site, keys):
        with iv.record(model, site) as states, torch.no_grad():
            model(**iv.prepare(model, processor, [query], demos=shown))
        return torch.nn.functional.pad(states[site][0], (keys - states[site].shape[-1], 0))

    contexts = {"explicit": [demos], "zero_shot": [[]], "counterfactual": traced[0].counterfactual_demos}
    for name, sets in contexts.items():
        for site in SITES[:2]:
            keys = traced[0].keys[name].shape[1]
            expected = torch.stack(
                [sum(alone(each, query, site, keys) for each in sets) / len(sets) for query in queries]
            )
            for traces in traced:
                close(getattr(traces, name)[site], expected)


def test_the_change_is_centred_over_the_querys_own_keys():
    (model, tokenizer), task, site = built("llama"), zoo.task("llama", 6), SITES[0]
    traces = iv.trace(model, tokenizer, task[:3], task[3:], sites=site, counterfactuals=1)
    for index, query in enumerate(task[3:]):
        own = len(tokenizer(f"Q: {query.input}\nA:", add_special_tokens=False).input_ids)
        for contrast, other in (("total", traces.zero_shot), ("mapping", traces.counterfactual)):
            moved = traces.explicit[site][index, :, -own:] - other[site][index, :, -own:]
            close(traces.change(site, contrast)[index, :, -own:], moved - moved.mean(dim=1, keepdim=True))
            assert not traces.change(site, contrast)[index, :, :-own].any()


def spans(model, processor, queries, **options):
    labels, batch = (
        iv.key_labels(model, processor, queries, **options),
        iv.prepare(model, processor, queries, **options),
    )
    assert np.array_equal(labels != "padding", batch["attention_mask"])
    decode = getattr(processor, "tokenizer", processor).decode
    runs = groupby(zip(labels[0], batch["input_ids"][0].tolist(), strict=True), key=lambda pair: pair[0])
    return [(str(label), decode([token for _, token in run])) for label, run in runs]


def test_key_labels_of_a_plain_prompt():
    demos = [iv.Example("hot", "cold"), iv.Example("big", "smallish")]
    assert spans(*built("llama"), ["up", "up up"], demos=demos) == [
        ("padding", "<pad>"),
        ("start", "<s>"),
        ("demonstration", "Q: hot\nA:"),
        ("label", " cold"),
        ("demonstration", "\n\nQ: big\nA:"),
        ("label", " smallish"),
        ("demonstration", "\n\n"),
        ("query", "Q: up\nA:"),
    ]
    assert spans(*built("llama"), ["up"]) == [("start", "<s>"), ("query", "Q: up\nA:")]


def test_key_labels_where_tokens_span_the_joins():
    demos, template = [iv.Example("up", "cold"), iv.Example("big", "small")], "{input} = {output}, "
    assert spans(*built("llama"), ["yellow"], demos=demos, template=template) == [
        ("start", "<s>"),
        ("demonstration", "up ="),
        ("label", " cold"),
        ("demonstration", ", big ="),
        ("label", " small"),
        ("demonstration", ","),
        ("query", " yellow ="),
    ]
    traces = iv.trace(*built("llama"), demos, ["yellow", "7"], sites=SITES[0], template=template)
    assert (traces.keys["zero_shot"] == "start").sum(axis=1).tolist() == [1, 1]
    assert traces.own_keys.sum(dim=1).tolist() == [2, 3]  # "yellow" is other tokens without a space before it


def test_keys_outside_a_sliding_window_take_no_part_in_the_change():
    task = zoo.task("mistral", 6)
    change = iv.trace(*built("mistral"), task[:3], task[3:], sites=SITES[0]).change(SITES[0])
    assert change.shape[-1] > 8 and change[..., -7:].all() and not change[..., :-7].any()


def test_key_labels_of_a_chat_with_a_system_prompt():
    model, tokenizer = zoo.build("llama")
    tokenizer.chat_template = "Be brief.<end_of_utterance>\n" + tokenizer.chat_template
    start, query = ("start", "Be brief.<end_of_utterance>\n"), ("query", "User: up<end_of_utterance>\nAssistant:")
    assert spans(model, tokenizer, ["up"], template="chat") == [start, query]
    assert spans(model, tokenizer, ["up"], template="chat", demos=[iv.Example("hot", "cold")]) == [
        start,
        ("demonstration", "User: hot<end_of_utterance>\nAssistant:"),
        ("label", " cold"),
        ("demonstration", "<end_of_utterance>\n"),
        query,
    ]


@pytest.mark.parametrize("family", zoo.VISION)
def test_key_labels_with_images(family):
    task = zoo.task(family, 3)
    found = spans(*built(family), task[2:], demos=task[:2])
    assert [text for label, text in found if label == "label"] == [f" {demo.output}" for demo in task[:2]]
    assert [text.replace("<image>", "") for label, text in found if label == "image"] == [""] * 3
    assert [label for label, _ in found[-3:]] == ["query", "image", "query"]


def test_counterfactual_keys_that_differ_are_marked():
    demos = [iv.Example("a", "red"), iv.Example("b", "greenish"), iv.Example("c", "a long answer")]
    traces = iv.trace(*built("llama"), demos, ["up"], sites=SITES[0])
    assert "mixed" in traces.keys["counterfactual"]
    assert np.array_equal(traces.keys["counterfactual"] == "query", traces.keys["explicit"] == "query")


def test_the_engine_runs_logit_edits_that_suit_any_prompt():
    (model, tokenizer), queries = built("llama"), zoo.task("llama", 3)
    edit = iv.Static({SITES[0]: torch.zeros(4, 1)}, operation="rescale")
    with iv.intervene(model, edit), torch.no_grad():
        logits = model(**iv.prepare(model, tokenizer, queries[:1])).logits[0, -1]
    gold = tokenizer(" " + queries[0].output, add_special_tokens=False).input_ids[0]
    close(iv.sweep(model, tokenizer, queries, [edit]).logprob[0, 0], logits.log_softmax(dim=0)[gold])
    with pytest.raises(iv.IntervError, match="one particular batch"):
        iv.sweep(model, tokenizer, queries, [iv.Static({SITES[1]: torch.zeros(9)})])
