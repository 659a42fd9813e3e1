import pytest
import torch

import interv as iv
from tests import planted, zoo
from tests.hooks import reference as ref

nnsight = pytest.importorskip("nnsight")

SITES = [
    iv.Site("resid_pre", 0),
    iv.Site("k", 1, head=1),
    iv.Site("heads", 1, head=2),
    iv.Site("attn", 1),
    iv.Site("resid", 2),
]


def wrapped(family):
    model, processor = zoo.build(family)
    return nnsight.NNsight(model), model, iv.prepare(model, processor, zoo.task(family, 3))


def edits():
    random = torch.Generator().manual_seed(0)
    mean, basis, weight = (torch.randn(*shape, zoo.WIDTH, generator=random) for shape in ((), (2,), (2,)))
    site = iv.Site("mlp", 1)
    edit = iv.Conditional(
        {site: mean}, {site: basis}, [(0.1 * weight, torch.ones(2))], reads=iv.Site("resid", 0), at="answer"
    )
    edit.follow_up = iv.Static({iv.Site("resid", 0): basis[0]}, at="generated")
    return edit, iv.Static({iv.Site("attn", 0): basis[1]})


@pytest.mark.parametrize("family", ["gpt2", "llama", "idefics3"])
def test_reads_writes_and_edits_equal_our_hooks(family):
    wrapper, model, batch = wrapped(family)
    with iv.record(wrapper, SITES, at="all") as expected:
        model(**batch)
    inside, found = iv.InTrace(wrapper), {}
    with wrapper.trace(**batch):
        for site in SITES:
            found[site] = inside.read(site)
    for site in SITES:
        ref.close(found[site], expected[site])

    zeros = torch.zeros(found[SITES[2]].shape[-1])
    with iv.intervene(model, iv.Static({SITES[2]: zeros}, at="all", operation="replace")):
        ablated = model(**batch).logits[:, -1]
    with wrapper.trace(**batch):
        inside.write(SITES[2], zeros)
        found["ablated"] = wrapper.output.logits[:, -1]
    with iv.intervene(model, *edits()):
        steered = model(**batch).logits[:, -1]
    steer = inside.steering(*edits())
    with wrapper.trace(**batch):
        steer()
        found["steered"] = wrapper.output.logits[:, -1]
    ref.close(found["ablated"], ablated)
    ref.close(found["steered"], steered)
    assert ref.differs(steered, model(**batch).logits[:, -1]) and ref.differs(ablated, model(**batch).logits[:, -1])


def test_generation_is_steered_as_by_our_hooks():
    model, tokenizer = zoo.build("llama")
    wrapper, batch = nnsight.TransformersModel(model, task="text-generation", tokenizer=tokenizer), ref.text(5, 9)
    options, found = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}, []
    with iv.intervene(model, *edits()):
        expected = model.generate(**batch, **options)
    steer = iv.InTrace(wrapper).steering(*edits())
    with wrapper.generate(**batch, **options) as tracer:
        for _ in tracer.iter[:4]:
            steer()
        found.append(tracer.result)
    with iv.intervene(wrapper, *edits()), wrapper.generate(**batch, **options) as tracer:
        found.append(tracer.result)
    assert found[0].tolist() == found[1].tolist() == expected.tolist() != model.generate(**batch, **options).tolist()
    with pytest.raises(iv.IntervError, match="new one"), wrapper.trace(**ref.text(13, 13)):
        steer()
    steer = iv.InTrace(wrapper).steering(iv.Static({iv.Site("resid", 0): torch.ones(zoo.WIDTH)}, at="image"))
    with pytest.raises(iv.IntervError, match="no token"), wrapper.trace(**batch):
        steer()


def test_a_diagnosis_takes_an_nnsight_model():
    (model, tokenizer), options = planted.build(), {"shots": 4, "queries": 6, "counterfactuals": 1, "progress": False}
    expected = iv.diagnose(model, tokenizer, planted.task(), **options)
    assert iv.diagnose(nnsight.NNsight(model), tokenizer, planted.task(), **options).predictions == expected.predictions


def test_attention_logits_are_read_around_a_trace_and_refused_inside():
    wrapper, model, batch = wrapped("llama")
    with pytest.raises(iv.IntervError, match="around the trace"):
        iv.InTrace(wrapper).steering(iv.Static({(site := iv.Site("attn_logits", 1)): torch.ones(4, 1)}))
    with iv.record(wrapper, site) as ours, wrapper.trace(**batch):
        pass
    with iv.record(plain := zoo.build("llama")[0], site) as theirs:
        plain(**batch)
    ref.close(ours[site], theirs[site])
    with pytest.raises(iv.IntervError, match="nnsight's models"):
        iv.InTrace(model)


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"])
@torch.no_grad()
def test_real_models_agree_with_nnsights_own_code(name):
    (model, processor), sees, found = iv.load_model(name), "VLM" in name, {}
    batch = iv.prepare(model, processor, iv.scenes(1) if sees else ["Peru"], image_size=64 if sees else None)
    site, vector = iv.Site("resid", 6), torch.linspace(-3, 3, model.config.get_text_config().hidden_size)
    with iv.record(model, iv.Site("mlp", 3), at="all") as states, iv.intervene(model, iv.Static({site: vector})):
        logits = model(**batch).logits
    wrapper = nnsight.NNsight(model)
    blocks = wrapper.model.text_model.layers if sees else wrapper.transformer.h
    with wrapper.trace(**batch):
        found["mlp"] = blocks[3].mlp.output
        blocks[6].output[:, -1] += vector
        found["logits"] = wrapper.output.logits
    torch.testing.assert_close((states[iv.Site("mlp", 3)], logits), (found["mlp"], found["logits"]), atol=1e-5, rtol=0)
