import pytest
import torch

import interv as iv
from tests import planted, zoo
from tests.methods.test_methods import QUICK, SMALL, accuracy

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Training did not help"),
]


@pytest.mark.parametrize("name", [*iv.METHODS, "tuned"])
@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float32), ("idefics3", torch.bfloat16)])
def test_an_edit_from_a_gpu_acts_alike_on_a_cpu(family, dtype, name):
    (model, processor), task = zoo.build(family), zoo.task(family)
    edit = iv.fit_method(
        model.to("cuda", dtype), processor, task, name, options=QUICK.get(name), original=True, **SMALL
    )
    ours, theirs = (iv.sweep(model.to(d, torch.float32), processor, task[:3], [edit]).logprob for d in ("cuda", "cpu"))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["live", "mimic", "tuned"])
def test_training_on_a_gpu_learns(name):
    model, tokenizer = planted.build()
    options = {"rate": 0.1} if name == "tuned" else None
    edit = iv.fit_method(model.cuda(), tokenizer, planted.task(), name, options=options, **SMALL | {"queries": 24})
    assert accuracy(edit, (model, tokenizer)) >= 0.4
