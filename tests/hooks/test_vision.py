"""Images stay with their rows, and edits stay out of the vision encoder."""

import pytest
import torch

import interv as iv
from tests import zoo
from tests.hooks import reference as ref


@pytest.mark.parametrize("name", zoo.VISION)
def test_an_image_reaches_only_later_tokens_of_its_own_row(name):
    model, processor = zoo.build(name)
    first, second, *queries = zoo.task(name, 4)
    site = iv.Site("resid", 2)

    def states_for(queries):
        batch = iv.prepare(model, processor, queries, demos=[first, second])
        with iv.record(model, site, at="image") as states:
            ref.output(model, batch)
        assert torch.equal(states.mask.sum(dim=1), (batch["input_ids"] == ref.IMAGE).sum(dim=1))
        return [row[real] for row, real in zip(states[site], states.mask, strict=True)]

    flipped = iv.Example(queries[0].input, queries[0].output, queries[0].image.rotate(180))
    before, after = states_for(queries), states_for([flipped, queries[1]])
    own = int((iv.prepare(model, processor, queries[:1])["input_ids"] == ref.IMAGE).sum())
    ref.close(after[1], before[1])
    ref.close(after[0][:-own], before[0][:-own])
    assert ref.differs(after[0][-own:], before[0][-own:])


def test_steering_leaves_the_image_features_alone(vlm):
    model, batch, _ = vlm
    entry = iv.Site("resid_pre", 0)
    with iv.record(model, entry, at="image") as states:
        plain = ref.output(model, batch)
        with iv.intervene(model, iv.Static(dict.fromkeys(iv.sites(model), ref.noise()), at="all")):
            assert ref.differs(ref.output(model, batch), plain)
    assert torch.equal(states[entry][:3], states[entry][3:])
