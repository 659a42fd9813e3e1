import pytest
import torch

import interv as iv
from tests import zoo
from tests.engine.cases import close


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_low_precision_checkpoint_loads_in_float32_on_a_cpu(tmp_path, family):
    (model, tokenizer), task = zoo.build(family), zoo.task(family, 4)
    loaded = iv.load_model(saved(tmp_path, model.bfloat16(), tokenizer), device="cpu")
    assert loaded[0].dtype == torch.float32 and not loaded[0].training
    original = zoo.build(family)[0]
    original.load_state_dict(model.state_dict())
    close(iv.trace(*loaded, task[:2], task[2:]).explicit, iv.trace(original, tokenizer, task[:2], task[2:]).explicit)
    assert iv.load_model(tmp_path, device="cpu", dtype="bfloat16")[0].dtype == torch.bfloat16


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    model, tokenizer = zoo.build("llama")
    with pytest.raises(iv.IntervError, match=r"lm_head\.weight.* random"):
        iv.load_model(saved(tmp_path, model.model, tokenizer))


def test_bad_requests_are_refused(tmp_path):
    with pytest.raises(iv.IntervError, match="Cannot load"):
        iv.load_model(tmp_path)
    saved(tmp_path, *zoo.build("llama"))
    for options, message in [({"device": "abacus"}, "not available"), ({"dtype": "int3"}, "Unknown dtype")]:
        with pytest.raises(iv.IntervError, match=message):
            iv.load_model(tmp_path, **options)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(iv.IntervError, match="Cannot load"):
        iv.load_model(tmp_path)
