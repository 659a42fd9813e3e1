import pytest
import torch

import interv as iv
from tests import zoo
from tests.engine.cases import routing
from tests.hooks import reference as ref
from tests.hooks.eager import HEADS, LAYER, SITE, by_hand

READS, Q, K = iv.Site("resid", 0), iv.Site("q", LAYER), iv.Site("k", LAYER)


def expected(model, row, prompt, edit):
    """The output of one row whose first `prompt` tokens are its prompt, with the bias spelt out term by term."""
    with iv.record(model, [READS, Q, K], at="all") as states:
        ref.output(model, row)
    (weight, offset), (query, key, heads) = edit.predictor[0], edit.factors[SITE]
    coefficients, length = weight @ states[READS][0, prompt - 1] + offset, row["input_ids"].shape[1]
    bias = torch.zeros(length, HEADS, length)
    for token in ref.positions(edit.at, range(length), prompt):
        for seen in range(edit.skip, prompt):
            bias[token, :, seen] = coefficients * (query @ states[Q][0, token]) * (key @ states[K][0, seen]) @ heads
    bias[..., edit.skip : prompt] -= bias[..., edit.skip : prompt].mean(dim=2, keepdim=True)
    return by_hand(model, row, slice(None), lambda logits: logits + bias)[0]


def test_a_padded_batch_equals_the_formula(family):
    model, edit = family.model, routing(family.model, LAYER, reads=READS)
    with iv.intervene(model, edit):
        outputs = ref.output(model, ref.positioned(family.batch))
    for output, row, length in zip(outputs, family.rows, family.lengths, strict=True):
        ref.close(output[-length:], expected(model, row, length, edit))
    assert ref.differs(outputs, ref.output(model, ref.positioned(family.batch)))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize(("name", "at"), [("llama", "answer"), ("mistral", "answer"), ("gpt2", "last")])
def test_a_saved_edit_generates_by_the_formula(name, at, options, tmp_path):
    model, batch = zoo.build(name)[0], ref.text(5, 9)
    (edit := routing(model, LAYER, reads=READS, at=at, skip=2)).save(tmp_path / "edit", model=model)
    with iv.intervene(model, iv.load(tmp_path / "edit")):
        tokens, outputs = ref.generate(model, batch, steps=4, **options)
    for index, (row, length) in enumerate(zip(ref.unpadded(batch), (5, 9), strict=True)):
        whole = ref.extended(row, tokens[index : index + 1, :-1])
        ref.close(outputs[index], expected(model, whole, length, edit)[length - 1 :])


def test_beams_agree_with_and_without_a_cache(llama):
    edit, results = routing(llama.model, 0, 2, reads=iv.Site("resid_pre", 0), at="answer"), []
    for use_cache in (True, False):
        with iv.intervene(llama.model, edit):
            results.append(ref.generate(llama.model, llama.batch, steps=4, num_beams=3, use_cache=use_cache))
    ref.close(*results)


def test_keys_that_were_cached_before_the_context_are_refused(llama):
    ids = llama.rows[1]["input_ids"]
    cache = llama.model.generate(ids[:, :4], max_new_tokens=1, return_dict_in_generate=True)
    cache = next(value for value in cache.values() if hasattr(value, "get_seq_length"))
    edit = routing(llama.model, LAYER, reads=READS)
    with pytest.raises(iv.IntervError, match="whole prompt"), iv.intervene(llama.model, edit):
        llama.model(ids[:, 4:], None, None, cache)


@pytest.mark.parametrize(
    ("site", "shapes", "options", "message"),
    [
        (iv.Site("mlp", 1), (24, 12, 4), {}, "whole layer's logits"),
        (SITE, (24, 12), {}, "three factors"),
        (SITE, (24, 12, 4), {"at": "all"}, 'Use at="last"'),
        (SITE, (24, 24, 4), {}, "has width 12"),
        (SITE, (24, 12, 3), {}, "has 4 heads"),
    ],
)
def test_factors_that_do_not_fit_are_refused(llama, site, shapes, options, message):
    factors, predictor = [torch.ones(1, width) for width in shapes], [(torch.ones(1, zoo.WIDTH), torch.ones(1))]
    with (
        pytest.raises(iv.IntervError, match=message),
        iv.intervene(llama.model, iv.Routing({site: factors}, predictor, reads=READS, **options)),
    ):
        pass
