"""Gradients, precision and devices."""

import copy

import pytest
import torch

import interv as iv
from tests import zoo
from tests.hooks import reference as ref

SITE, VECTOR = iv.Site("resid", 1), 3 * ref.noise()


def test_a_trainable_value_gets_the_reference_gradient(family):
    model, _, (row, *_) = family
    ours, theirs = torch.nn.Parameter(VECTOR.clone()), VECTOR.clone().requires_grad_()
    with iv.intervene(model, iv.Static({SITE: ours})):
        loss = model(**row)[0].square().mean()
    loss.backward()

    def add(_module, _args, state):
        return torch.cat([state[:, :-1], state[:, -1:] + theirs], dim=1)

    with ref.blocks(model)[1].register_forward_hook(add):
        model(**row)[0].square().mean().backward()
    assert theirs.grad.any()
    torch.testing.assert_close(ours.grad, theirs.grad)
    assert all(weight.grad is None for weight in model.parameters())


def test_an_attached_record_passes_gradients(llama):
    model, batch, _ = llama
    value = torch.nn.Parameter(VECTOR.clone())
    with iv.intervene(model, iv.Static({SITE: value})), iv.record(model, SITE, detach=False) as states:
        model(**batch)
    states[SITE].sum().backward()
    assert torch.equal(value.grad, torch.full_like(value, 3))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_refused(decoder, reentrant):
    model = copy.deepcopy(decoder.model).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    edit = iv.Static({SITE: torch.nn.Parameter(VECTOR.clone())})
    with pytest.raises(iv.IntervError, match="checkpointing"), iv.intervene(model, edit):
        model(**decoder.batch)


def check_low_precision(model, row):
    wanted, _ = ref.run(model, row, 1, [-1], lambda state: (state.float() + VECTOR.to(state.device)).bfloat16())
    with iv.intervene(model, iv.Static({SITE: VECTOR})), iv.record(model, SITE) as states:
        found = ref.output(model, row)[0]
    assert (states[SITE].dtype, states[SITE].device) == (torch.bfloat16, model.device)
    assert torch.equal(found, wanted)
    assert ref.differs(found, ref.output(model, row)[0])


def test_a_float32_vector_on_a_bfloat16_model(family):
    row = {name: value.bfloat16() if value.is_floating_point() else value for name, value in family.rows[0].items()}
    check_low_precision(copy.deepcopy(family.model).bfloat16(), row)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cpu_float32_vector_on_a_cuda_bfloat16_model():
    model = zoo.build("llama")[0].to("cuda", torch.bfloat16)
    check_low_precision(model, {name: value.cuda() for name, value in ref.text(6).items()})
