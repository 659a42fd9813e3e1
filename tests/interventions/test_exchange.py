from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import interv as iv
from interv.engine.traces import CONTEXTS
from tests import zoo
from tests.hooks import reference as ref

MODEL, BATCH = zoo.build("llama")[0].requires_grad_(False), ref.text(5, 7)
BLOCKS = MODEL.model.layers
ONE, OTHER = torch.randn(2, zoo.WIDTH, generator=torch.Generator().manual_seed(0))
RESID = iv.Site("resid", 1)


def scores(edit=None, hooks=(), *, cached=True):
    """Of three generated tokens, under an edit or under (module, function of its output)."""

    def on_output(change):
        return lambda _, __, out: (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    with ExitStack() as stack:
        for module, change in hooks:
            stack.enter_context(module.register_forward_hook(on_output(change)))
        if edit:
            stack.enter_context(iv.intervene(MODEL, edit))
        options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": cached}
        return torch.stack(MODEL.generate(**BATCH, max_new_tokens=3, min_new_tokens=3, **options).logits)


@pytest.mark.parametrize("layer_type", ["decoder_block", "self_attn", "mlp"])
@pytest.mark.parametrize("tokens", [None, [-1]])
def test_a_steering_vector_keeps_its_layers_and_timing(layer_type, tokens):
    def add(output):
        return output.index_add(
            1, (rows := torch.arange(output.shape[1])[tokens or slice(None)]), 2 * ONE.expand(2, len(rows), -1)
        )

    theirs = SimpleNamespace(layer_activations={-2: ONE}, layer_type=layer_type)
    edit = iv.from_steering_vector(MODEL, theirs, multiplier=2, token_indices=tokens)
    ref.close(scores(edit), scores(hooks=[(getattr(BLOCKS[1], layer_type, BLOCKS[1]), add)]))
    fields, options = iv.to_steering_vector(MODEL, edit)
    assert (fields["layer_type"], options) == (
        layer_type,
        {"token_indices": [-1], "min_token_index": None} if tokens else {},
    )
    torch.testing.assert_close(fields["layer_activations"], {1: 2 * ONE})


def test_repeng_and_gguf(tmp_path):
    edit = iv.from_repeng(
        MODEL, SimpleNamespace(directions={2: ONE.numpy(), 1: OTHER.double().numpy(), 0: ONE}), layers=[1, -1], coeff=-1
    )
    ref.close(scores(edit), scores(hooks=[(BLOCKS[2], lambda h: h - ONE), (BLOCKS[1], lambda h: h - OTHER)]))
    gguf = pytest.importorskip("gguf")
    iv.save_gguf(MODEL, edit, tmp_path / "vector.gguf")
    reader = gguf.GGUFReader(tmp_path / "vector.gguf")
    names = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.get_field(name).contents() for name in names] == ["controlvector", "llama", 2]
    found = [(each.name, each.tensor_type.name, each.data.tolist()) for each in reader.tensors]
    assert found == [("direction.1", "F32", (-OTHER).tolist()), ("direction.2", "F32", (-ONE).tolist())]


@pytest.mark.parametrize("at", ["last", "answer", "prompt", "all"])
def test_transformer_lens_hooks_keep_the_timing(at):
    edit = iv.from_transformer_lens(MODEL, {"blocks.1.hook_resid_post": ONE, "blocks.0.hook_attn_out": OTHER}, at=at)
    edit.follow_up = iv.Static({iv.Site("mlp", 2): OTHER}, at="generated")
    modules = {"blocks.1.hook_resid_post": BLOCKS[1], "blocks.0.hook_attn_out": BLOCKS[0].self_attn}
    modules["blocks.2.hook_mlp_out"] = BLOCKS[2].mlp
    hooks = [(modules[name], hook) for name, hook in iv.to_transformer_lens(edit, prompt_length=7)]
    ref.close(scores(edit), scores(hooks=hooks))
    with pytest.raises(iv.IntervError, match="8 tokens"):
        scores(hooks=hooks, cached=False)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: iv.to_repeng(MODEL, iv.Static({RESID: ONE})), "acts at='last', and there"),
        (lambda: iv.to_steering_vector(MODEL, iv.Static({RESID: ONE})), "acts at='last', and there"),
        (
            lambda: iv.to_steering_vector(MODEL, iv.Static({RESID: ONE, iv.Site("mlp", 0): ONE}, at="all")),
            "only whole 'resid'",
        ),
        (lambda: iv.to_layers(iv.Static({RESID: ONE}, at="all", operation="replace")), "adds one fixed vector"),
        (lambda: iv.save_gguf(MODEL, iv.from_layers(MODEL, {0: ONE}), "never.gguf"), "layer 0"),
        (lambda: iv.from_steering_vector(zoo.build("olmo2")[0], SimpleNamespace(layer_type="mlp")), "norms its"),
        (lambda: iv.from_layers(MODEL, {3: ONE}), "no layer 3"),
        (lambda: iv.from_layers(MODEL, {2: ONE, -1: ONE}), "same layer"),
        (lambda: iv.from_layers(MODEL, {1: ONE[:5]}), "has width 40"),
        (lambda: iv.from_steering_vector(MODEL, SimpleNamespace(layer_type="mlp"), token_indices=[0]), "counts tokens"),
        (lambda: iv.from_steering_vector(MODEL, SimpleNamespace(layer_type="input_layernorm")), "no site"),
        (lambda: iv.from_transformer_lens(MODEL, {"blocks.0.attn.hook_z": ONE}), "no site here"),
        (lambda: iv.to_transformer_lens(iv.Static({RESID: ONE})), "prompt_length"),
        (
            lambda: iv.Traces.from_tensors(explicit={RESID: np.ones((3, 4))}, zero_shot={RESID: np.ones((2, 4))}),
            "same queries",
        ),
        (
            lambda: iv.Traces.from_tensors(explicit={RESID: np.ones((3, 2, 4))}, zero_shot={RESID: np.ones((3, 2, 4))}),
            "same queries",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused(convert, message):
    with pytest.raises(iv.IntervError, match=message):
        convert()


def test_diagnostics_take_plain_arrays():
    task = zoo.task("llama")
    traces = iv.trace(MODEL, zoo.tokenizer(), task[:4], task[4:25], counterfactuals=1)
    arrays = {name: {site: each.numpy() for site, each in getattr(traces, name).items()} for name in CONTEXTS}
    assert iv.site_diagnostics(iv.Traces.from_tensors(**arrays)) == iv.site_diagnostics(traces)
