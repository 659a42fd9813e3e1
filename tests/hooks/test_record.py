"""What a record holds, and for how long."""

import gc
import weakref

import pytest
import torch

import interv as iv
from tests import zoo
from tests.hooks import reference as ref

SITE = iv.Site("resid", 1)


def test_records_share_memory_with_nothing(family):
    model, batch, _ = family
    with iv.record(model, SITE, at="all") as states:
        model(**batch)
    before = states[SITE].clone()
    states[SITE].zero_()

    def wipe(_module, args):
        args[0].zero_()

    with iv.record(model, SITE, at="all") as again, ref.blocks(model)[2].register_forward_pre_hook(wipe):
        model(**batch)
    source = before.clone().requires_grad_()  # such a value is held, not copied
    patch = iv.Static({SITE: source}, at="all", operation="replace")
    with iv.intervene(model, patch), ref.blocks(model)[2].register_forward_pre_hook(wipe):
        ref.output(model, ref.positioned(batch))
    assert before.any()
    assert all(torch.equal(each, before) for each in (states[SITE], again[SITE], source))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_record_keeps_only_its_tokens_and_no_graph(name):
    model, _ = zoo.build(name)
    sites = [SITE, iv.Site("k", 1, head=1)]
    with iv.record(model, sites) as states:
        model(**ref.text(50, 30))
    for site in sites:
        held = [piece.values[site] for piece in states._pieces]
        assert sum(tensor.untyped_storage().nbytes() for tensor in held) == states[site].nbytes
        assert states[site].ndim == 2
        assert not states[site].requires_grad


def test_records_and_models_are_freed_without_the_collector():
    model, _ = zoo.build("llama")
    gc.disable()
    try:
        with iv.record(model, SITE) as states, iv.intervene(model, iv.Static({SITE: ref.noise()})):
            ref.generate(model, ref.text(4))
        alive = [weakref.ref(states), weakref.ref(model)]
        del states, model
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_calls_add_rows(llama):
    model, _, rows = llama
    with iv.record(model, SITE, at="all") as states:
        for row in rows:
            model(**row)
    assert states.mask.sum(dim=1).tolist() == llama.lengths
    ref.close(states[SITE][states.mask], torch.cat([ref.run(model, row, SITE.layer)[1] for row in rows]))


def test_missing_records_raise(llama):
    model, batch, _ = llama
    with iv.record(model, SITE) as states:
        with pytest.raises(iv.IntervError, match="Nothing was recorded"):
            states[SITE]
        model(**batch)
        with pytest.raises(IndexError):
            model(batch["input_ids"] + 9999)
    with pytest.raises(iv.IntervError, match="incomplete"):
        states[SITE]
    with pytest.raises(KeyError):
        states[iv.Site("resid", 0)]
