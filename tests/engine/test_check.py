import re
from pathlib import Path

import pytest
import torch

import interv as iv
from interv.cli import main
from interv.engine.check import FAST
from interv.engine.setup import open_engine
from interv.hooks import layouts
from tests import zoo
from tests.hooks import reference as ref


@pytest.fixture(autouse=True)
def forget_layouts():
    known = dict(layouts.LAYOUTS)
    yield
    layouts.LAYOUTS.clear()
    layouts.LAYOUTS.update(known)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", zoo.DECODERS)
def test_every_family_passes(family, dtype):
    result = iv.check(zoo.build(family)[0].to(dtype))
    assert result.passed and max(result.errors.values()) <= result.tolerance, result
    assert (FAST in result.errors) == (family not in ("gemma2", "qwen2"))


def test_the_documented_families_are_the_tested_ones():
    table = (Path(__file__).parents[2] / "docs/hooks.md").read_text().split("## Models")[1].split("\n\n")[1]
    documented = set(re.findall(r"`(\w+)`", table)) - {"model_type", "clip", "siglip"}
    assert documented == set(zoo.FAMILIES) == {*layouts.LAYOUTS, *layouts.VISION_LAYOUTS}


def test_an_unknown_family_is_accepted_only_if_a_layout_passes():
    model, tokenizer = zoo.build("smollm3")
    with pytest.raises(iv.IntervError, match="Unknown architecture"):
        iv.sites(model)
    assert iv.check(model).inferred_from == "llama"
    assert iv.diagnose(model, tokenizer, zoo.task("llama"), shots=4, queries=6, progress=False).families

    for odd in ({"residual_multiplier": 0.5}, {"logits_scaling": 4.0}):
        with pytest.raises(iv.IntervError, match="No known layout"):
            iv.check(zoo.build("granite", **odd)[0])
        assert "granite" not in layouts.LAYOUTS


def test_a_registered_layout_is_checked():
    model = zoo.build("olmo2")[0]
    iv.register_layout("olmo2")
    assert not iv.check(model).passed and "FAILED  The branches" in str(iv.check(model))
    iv.register_layout("olmo2", attn="post_attention_layernorm", mlp=iv.Tap("post_feedforward_layernorm"))
    assert iv.check(model).passed
    with pytest.raises(iv.IntervError, match="no part 'ffn'"):
        iv.register_layout("olmo2", ffn="mlp")


def test_a_fast_path_that_fails_is_not_used():
    model, tokenizer = zoo.build("mistral")
    iv.register_layout("mistral", packable=True)  # which forgets its window
    assert open_engine(model, tokenizer)._packed
    assert (result := iv.check(model)).passed and result.errors[FAST] > result.tolerance
    ours, plain = (iv.sweep(model, tokenizer, zoo.task("llama", 3), [None], fast=f).logprob for f in (True, False))
    ref.close(ours, plain)


def test_the_command(tmp_path, capsys):
    for part in zoo.build("llama"):
        part.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["check", str(tmp_path)])
    assert "Passed" in capsys.readouterr().out


@pytest.mark.real
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def test_real_models_pass_on_the_fast_path(name):
    result = iv.check(iv.load_model(name, device="cpu")[0])
    assert result.passed and result.errors[FAST] < 1e-4, result
