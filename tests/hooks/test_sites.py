"""A site is the same quantity on every family."""

import copy

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import interv as iv
from interv.hooks.sites import KINDS, PER_HEAD
from tests import zoo
from tests.hooks import reference as ref

SUPPORTED = ("resid_pre", "q", "k", "heads", "attn", "mlp", "resid")


def record_all(model, batch):
    with iv.record(model, iv.sites(model, *SUPPORTED), at="all") as states:
        result = ref.output(model, batch)
    return states, result


def test_recording_and_zero_edits_change_no_bit(family):
    model, batch, _ = family
    plain, weights = ref.output(model, batch), copy.deepcopy(model.state_dict())
    states, recorded = record_all(model, batch)
    zeros = {site: torch.zeros(state.shape[-1]) for site, state in states.items()}
    with (
        ref.untouched(model),
        iv.intervene(model, iv.Static(zeros, at="all"), iv.Static(zeros, operation="add_renorm")),
    ):
        assert torch.equal(ref.output(model, batch), plain)
        torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(recorded, plain)


def test_recording_and_zero_edits_leave_generation_alone(decoder):
    model, batch, _ = decoder
    plain = ref.generate(model, batch)
    zeros = iv.Static(dict.fromkeys(iv.sites(model), torch.zeros(zoo.WIDTH)), at="answer")
    with iv.record(model, iv.sites(model), at="all"), iv.intervene(model, zeros):
        torch.testing.assert_close(ref.generate(model, batch), plain, atol=0, rtol=0)


def test_the_branches_add_up_to_the_block(decoder):
    states, _ = record_all(decoder.model, decoder.batch)
    for layer in range(zoo.LAYERS):
        parts = [states[iv.Site(kind, layer)] for kind in ("resid_pre", "attn", "mlp")]
        assert all(part.shape == (*decoder.batch["input_ids"].shape, zoo.WIDTH) and part.any() for part in parts)
        ref.close(sum(parts), states[iv.Site("resid", layer)])


def test_bert_norms_each_sum():
    model, _ = zoo.build("bert")
    states, _ = record_all(model, ref.text(5, 3))
    for layer, block in enumerate(ref.blocks(model)):
        middle = block.attention.output.LayerNorm(states[iv.Site("resid_pre", layer)] + states[iv.Site("attn", layer)])
        ref.close(block.output.LayerNorm(middle + states[iv.Site("mlp", layer)]), states[iv.Site("resid", layer)])


def test_a_block_without_its_branches_is_the_identity(decoder):
    model, batch, _ = decoder
    zeros = {iv.Site(kind, 1): torch.zeros(zoo.WIDTH) for kind in ("attn", "mlp")}
    with iv.intervene(model, iv.Static(zeros, at="all", operation="replace")):
        states, _ = record_all(model, batch)
    assert torch.equal(states[iv.Site("resid", 1)][states.mask], states[iv.Site("resid", 0)][states.mask])


def test_resid_is_the_hidden_state_before_the_final_norm():
    model, _ = zoo.build("llama")
    with iv.record(model, iv.sites(model, "resid"), at="all") as states:
        hidden = model(**ref.text(6, 6), output_hidden_states=True).hidden_states
    first, second, last = states.values()
    torch.testing.assert_close((first, second, model.model.norm(last)), hidden[1:], atol=0, rtol=0)


@pytest.mark.parametrize("kind", SUPPORTED)
def test_only_its_own_record_patches_a_site_without_effect(family, kind):
    model, batch, _ = family
    site, real = iv.Site(kind, 1), batch["attention_mask"].bool()
    with iv.record(model, site, at="all") as states:
        plain = ref.output(model, batch)
    with iv.intervene(model, iv.Static(states, at="all", operation="replace")):
        assert torch.equal(ref.output(model, batch), plain)
    with iv.intervene(model, iv.Static({site: -states[site]}, at="all", operation="replace")):
        edited = ref.output(model, batch)
    assert all(ref.differs(edited[row, real[row]], plain[row, real[row]]) for row in range(3))


def head_weights(model, kind):
    """Views of the parameters that make, or for "heads" consume, head 1 of layer 1."""
    block = ref.blocks(model)[1]
    if model.config.model_type == "gpt2":  # Conv1D stores [inputs, outputs], and fuses q, k and v
        fused, part = block.attn.c_attn, slice(10, 20) if kind == "q" else slice(50, 60)
        return [block.attn.c_proj.weight[10:20]] if kind == "heads" else [fused.weight[:, part], fused.bias[part]]
    if model.config.model_type == "bert":
        linear = block.attention.self.query if kind == "q" else block.attention.self.key
        out = block.attention.output.dense
        return [out.weight[:, 10:20]] if kind == "heads" else [linear.weight[10:20], linear.bias[10:20]]
    attention = block.self_attn
    if model.config.model_type == "phi3" and kind != "heads":
        return [attention.qkv_proj.weight[slice(6, 12) if kind == "q" else slice(30, 36)]]
    if model.config.model_type == "qwen2" and kind != "heads":
        return [each[6:12] for each in getattr(attention, f"{kind}_proj").parameters()]
    return [attention.o_proj.weight[:, 6:12] if kind == "heads" else getattr(attention, f"{kind}_proj").weight[6:12]]


@pytest.mark.parametrize("kind", ["heads", "q", "k"])
@pytest.mark.parametrize("factor", [0.0, -2.0])
def test_scaling_a_head_equals_scaling_its_weights(family, kind, factor):
    model, batch, _ = family
    site, real, twin = iv.Site(kind, 1, head=1), batch["attention_mask"].bool(), copy.deepcopy(model)
    for weight in head_weights(twin, kind):
        weight *= factor
    width = 10 if model.config.model_type in ("gpt2", "bert") else 6
    whole = iv.Site(kind, 1)
    with iv.record(model, [site, whole]) as states:
        plain = ref.output(model, batch)[real]
    with iv.intervene(model, iv.Static({site: torch.full((width,), factor)}, at="all", operation="rescale")):
        edited = ref.output(model, batch)[real]
    ref.close(edited, ref.output(twin, batch)[real])
    assert ref.differs(edited, plain)
    assert torch.equal(states[site], states[whole][:, width : 2 * width])


def test_q_and_k_are_the_projections_before_rope(llama):
    states, _ = record_all(llama.model, llama.batch)
    block = ref.blocks(llama.model)[1]
    normed = block.input_layernorm(states[iv.Site("resid_pre", 1)])
    ref.close(states[iv.Site("q", 1)], normed @ block.self_attn.q_proj.weight.T)
    ref.close(states[iv.Site("k", 1)], normed @ block.self_attn.k_proj.weight.T)


def test_sites_are_those_of_the_text_stack_in_running_order(family):
    expected = [iv.Site(kind, layer) for layer in range(zoo.LAYERS) for kind in ("attn", "mlp")]
    assert iv.sites(family.model, "mlp", "attn") == expected


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.sampled_from(KINDS), st.integers(0, 200), st.none() | st.integers(0, 200))
def test_a_site_survives_its_name(kind, layer, head):
    site = iv.Site(kind, layer, head if kind in PER_HEAD else None)
    assert iv.Site.parse(site.name) == site


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("residual", 0), "Unknown site kind 'residual'"),
        (("resid", -1), "counted from 0"),
        (("resid", 1.0), "whole number"),
        (("mlp", 0, 1), "has no heads"),
        (("resid", 99), "layers 0 to 2"),
        (("q", 0, 4), "heads 0 to 3"),
        (("k", 0, 2), "heads 0 to 1"),
        (("attn_logits", 0, 4), "heads 0 to 3"),
    ],
)
def test_a_site_that_does_not_exist_is_refused(llama, arguments, message):
    model = llama.model
    with ref.untouched(model):
        with pytest.raises(iv.IntervError, match=message), iv.record(model, iv.Site(*arguments)):
            pass
        with pytest.raises(iv.IntervError, match=message):
            iv.intervene(model, iv.Static({iv.Site(*arguments): ref.noise()})).__enter__()


@pytest.mark.parametrize(("sites", "message"), [([], "No sites"), ("resid.1", "Expected a site")])
def test_what_is_no_site_is_refused(llama, sites, message):
    with pytest.raises(iv.IntervError, match=message), iv.record(llama.model, sites):
        pass


def test_an_unknown_architecture_is_refused():
    config = tf.OPTConfig(vocab_size=9, hidden_size=8, ffn_dim=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(iv.IntervError, match=r"Unknown architecture 'opt'.*llama"):
        iv.sites(tf.OPTForCausalLM(config))
    with pytest.raises(iv.IntervError, match="Expected a loaded transformers model"):
        iv.sites(torch.nn.Linear(2, 2))
