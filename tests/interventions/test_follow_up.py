import pytest
import torch

import interv as iv
from tests import zoo
from tests.engine.cases import built, conditional, followed, static

EARLY, LATE = iv.Site("mlp", 0), iv.Site("resid", 1)


def logits(model, batch, *edits, **options):
    with iv.intervene(model, *edits):
        output = model.generate(**batch, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_saved_follow_up_acts_as_a_second_edit(beams, tmp_path):
    model, tokenizer = built("llama")
    batch = iv.prepare(model, tokenizer, zoo.task("llama", 3))
    first, second = conditional(model, LATE, reads=LATE), static(model, EARLY, at="generated", operation="add_renorm")
    alone, both = logits(model, batch, first, num_beams=beams), logits(model, batch, first, second, num_beams=beams)
    followed(first, second).save(tmp_path / "edit")
    assert torch.equal(logits(model, batch, iv.load(tmp_path / "edit"), num_beams=beams), both)
    assert torch.equal(alone[0], both[0]) and not torch.allclose(alone[1], both[1])


def test_it_idles_in_a_pass_over_prompts():
    model, tokenizer = built("llama")
    batch, outputs = iv.prepare(model, tokenizer, zoo.task("llama", 3)), []
    for follow_up in (None, static(model, EARLY, at="generated")):
        with iv.intervene(model, followed(static(model, LATE), follow_up)):
            outputs.append(model(**batch).logits)
    assert torch.equal(*outputs)


def test_one_that_does_not_fit_is_refused(tmp_path):
    model, tokenizer = built("llama")
    with pytest.raises(iv.IntervError, match='at="generated"'):
        followed(static(model, LATE), static(model, EARLY)).save(tmp_path / "edit")
    narrow = followed(static(model, LATE), iv.Static({EARLY: torch.ones(3)}, at="generated"))
    with pytest.raises(iv.IntervError, match="has width"):
        iv.predict(model, tokenizer, ["up"], intervention=narrow)
