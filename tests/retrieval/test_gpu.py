import numpy as np
import pytest
import torch

import retrieval as rt
from tests import zoo
from tests.retrieval import cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("family", ["bert", *cases.DUAL])
def test_an_index_from_a_gpu_serves_a_cpu(family, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (model, processor), images = cases.parts(family), family in cases.DUAL
    examples, queries = cases.pool(80, images=images), cases.pool(5, seed=1, images=images)
    cases.build(examples, encoder=rt.Encoder(model.cuda(), processor)).save(tmp_path)
    ours, theirs = rt.CoRA.load(tmp_path, cases.encoder(family)), cases.build(examples, encoder=cases.encoder(family))
    np.testing.assert_allclose(cases.scores(ours, queries), cases.scores(theirs, queries), atol=1e-3)


def test_a_comparison_is_the_same_on_a_gpu():
    model, tokenizer = zoo.build("llama")
    options = {"retrievers": ["random"], "k": 3, "max_new_tokens": 3, "progress": False}
    ours, theirs = (
        rt.compare(model.to(device), tokenizer, cases.pool(30), cases.pool(6, seed=1), **options)
        for device in ("cuda", "cpu")
    )
    assert ours == theirs
