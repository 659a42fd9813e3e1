"""The pieces that the engine runs add up to the model."""

import pytest
import torch

import interv as iv
from interv.hooks.anatomy import Anatomy
from interv.hooks.blocks import Blocks, borrowed
from tests import zoo
from tests.hooks import reference as ref


def causal(_layer, query, key, value, scale):
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query[None], key[None], value[None], is_causal=True, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def test_blocks_run_in_two_parts_give_the_models_logits(decoder):
    model, _, (row, *_) = decoder
    blocks, ids = Blocks(Anatomy(model)), row["input_ids"][0]
    if not blocks.anatomy.layout.packable:
        pytest.skip("its attention is not the plain one supplied here")
    pixels = {name: value for name, value in row.items() if name not in ("input_ids", "attention_mask")}
    wanted = ref.output(model, row)[0]  # first, because transformers leaves hooks of its own on a vision encoder
    with ref.untouched(model), borrowed(blocks.anatomy), blocks.opened():
        inputs = (blocks.embed(ids, [blocks.image_features(pixels)] if pixels else []), torch.arange(len(ids)), causal)
        logits = blocks.logits(blocks.run(*inputs, range(1, zoo.LAYERS), hidden=blocks.run(*inputs, range(1))))
    ref.close(logits, wanted)


def test_a_borrowed_model_has_no_dropout_and_gets_its_mode_back():
    model, row = zoo.build("gpt2")[0], ref.text(5)
    plain = ref.output(model, row)
    with borrowed(Anatomy(model.train())):
        assert torch.equal(model(**row).logits, plain)
    assert all(module.training for module in model.modules())


def test_a_model_with_an_open_context_cannot_be_borrowed(llama):
    with iv.record(llama.model, iv.Site("resid", 0)), pytest.raises(iv.IntervError, match="outside the with block"):
        borrowed(Anatomy(llama.model)).__enter__()
