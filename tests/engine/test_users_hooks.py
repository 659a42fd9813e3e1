"""A model that carries the user's own steering hooks gives the same results on every path."""

import pytest
import torch

import interv as iv
from tests import zoo

QUERIES = zoo.task("llama")[4:12]


def in_place(_module, _args, output):
    output[:, -1] += 1


def returned(_module, _args, output):
    return torch.cat([output[:, :-1], output[:, -1:] + 1], dim=1)


def on_input(_module, args):
    return (returned(None, None, args[0]), *args[1:])


def on_logits(_module, _args, output):
    output.logits[:, -1, 50] += 100


HOOKS = {
    "in place": lambda model: model.model.layers[1].register_forward_hook(in_place),
    "returned": lambda model: model.model.layers[0].mlp.register_forward_hook(returned),
    "input": lambda model: model.model.layers[2].register_forward_pre_hook(on_input),
    "logits": lambda model: model.register_forward_hook(on_logits),
}


def results(model, tokenizer, **options):
    edit = iv.Static({iv.Site("resid", 2): torch.linspace(-1, 1, zoo.WIDTH)})
    traces = iv.trace(model, tokenizer, zoo.task("llama")[:4], QUERIES, sites=iv.Site("resid", 2), **options)
    swept = iv.sweep(model, tokenizer, QUERIES, [None, edit], **options).logprob
    answers = iv.predict(model, tokenizer, QUERIES, intervention=edit, max_new_tokens=3, **options)
    return [*traces.explicit.values(), *traces.counterfactual.values(), swept], answers


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_edits_the_last_token_reaches_every_query(hook):
    model, tokenizer = zoo.build("llama")
    unsteered = results(model, tokenizer)[1]
    HOOKS[hook](model)
    (ours, answers), (plain, expected) = results(model, tokenizer), results(model, tokenizer, fast=False)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    assert answers == expected != unsteered


def test_a_hook_that_only_watches_keeps_the_fast_path():
    model, tokenizer = zoo.build("llama")
    rows = set()
    model.model.layers[1].register_forward_hook(lambda _module, _args, output: rows.add(len(output)))
    results(model, tokenizer)
    assert rows == {1}
