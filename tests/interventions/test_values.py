"""Which value an edit has, and how it meets the activation."""

import pytest
import torch

import interv as iv
from interv.interventions.base import OPERATIONS
from tests import zoo
from tests.hooks import reference as ref

SITE, VECTOR = iv.Site("resid", 1), 3 * ref.noise()
FORMULAS = {
    "add": lambda state, value: state + value,
    "replace": lambda state, value: 0 * state + value,
    "rescale": lambda state, value: state * value,
    "add_renorm": lambda state, value: torch.stack([(s + value) / (s + value).norm() * s.norm() for s in state]),
    "turn": lambda state, value: torch.stack(
        [FORMULAS["add_renorm"]([s], value * (s.norm() - min(0, s @ value) / value.norm()))[0] for s in state]
    ),
}


def conditional(dtype=torch.float32, **changes):
    shapes = [(zoo.WIDTH,), (2, zoo.WIDTH), (2, zoo.WIDTH), (2,)]
    mean, basis, weight, bias = (ref.noise(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes))
    parts = {"means": {SITE: mean}, "bases": {SITE: basis}, "predictor": [(weight, bias)], "reads": SITE}
    return iv.Conditional(**parts | changes)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=["shared", "broadcast", "per row"])
def test_each_operation_follows_its_formula(operation, shape):
    model, batch, values = zoo.build("llama")[0], ref.text(6, 4), 3 * ref.noise(*shape, zoo.WIDTH)
    with iv.intervene(model, iv.Static({SITE: values}, at=[1, -1], operation=operation)):
        found = ref.output(model, batch)[:, -1]
    for row, value, logits in zip(ref.unpadded(batch), values.expand(2, -1), found, strict=True):
        ref.close(logits, ref.run(model, row, 1, [1, -1], lambda s, v=value: FORMULAS[operation](s, v))[0][-1])
        assert ref.differs(logits, ref.output(model, row)[0, -1])


def test_renormalising_a_sum_of_zero_gives_zero():
    edit = iv.Static({SITE: VECTOR}, operation="add_renorm")
    assert torch.equal(edit.combine(-VECTOR, VECTOR), torch.zeros_like(VECTOR))


def test_norms_are_taken_beyond_the_range_of_float16():
    state = torch.full((1, zoo.WIDTH), 3e4)
    found = iv.Static({SITE: VECTOR}, operation="add_renorm").combine(state.half(), 1e3 * VECTOR)
    torch.testing.assert_close(found, FORMULAS["add_renorm"](state, 1e3 * VECTOR).half())


def test_a_value_is_copied_unless_it_is_trained():
    fixed, trained = VECTOR.clone(), torch.nn.Parameter(VECTOR.clone())
    edit = iv.Static({SITE: fixed, iv.Site("mlp", 0): trained})
    fixed.zero_()
    assert torch.equal(edit.vectors[SITE], VECTOR)
    assert [each is trained for each in edit.parameters()] == [True]


def test_an_mlp_predictor_splits_its_coefficients_in_the_order_of_the_means():
    model, batch, width = zoo.build("llama")[0], ref.text(6, 4), zoo.WIDTH
    late, early = iv.Site("resid", 2), iv.Site("resid", 1)
    shapes = [(width,), (width,), (1, width), (2, width), (5, width), (5,), (3, 5), (3,)]
    mean_l, mean_e, basis_l, basis_e, w0, b0, w1, b1 = (ref.noise(*s, seed=i) / 2 for i, s in enumerate(shapes))
    means, bases = {late: mean_l, early: mean_e}, {early: basis_e, late: basis_l}
    with iv.intervene(model, iv.Conditional(means, bases, [(w0, b0), (w1, b1)], reads=iv.Site("resid", 0))):
        found = ref.output(model, batch)[:, -1]
    for row, logits in zip(ref.unpadded(batch), found, strict=True):
        hidden = w0 @ ref.run(model, row, 0)[1][-1] + b0
        c = w1 @ (hidden * (1 + torch.erf(hidden / 2**0.5)) / 2) + b1
        _, state = ref.run(model, row, 1, [-1], lambda s, c=c: s + mean_e + c[1:] @ basis_e)
        with ref.blocks(model)[1].register_forward_hook(lambda *_, state=state: state[None]):
            wanted, _ = ref.run(model, row, 2, [-1], lambda s, c=c: s + mean_l + c[:1] @ basis_l)
        ref.close(logits, wanted[-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_predictions_are_in_float32_or_better(dtype):
    edit, state = conditional(dtype, bases={SITE: ref.noise(2, zoo.WIDTH)}), ref.noise(3, zoo.WIDTH, seed=9).bfloat16()
    ((weight, bias),) = edit.predictor
    wanted = edit.means[SITE].double() + (state.double() @ weight.double().T + bias) @ edit.bases[SITE].double()
    with torch.autocast("cpu", torch.bfloat16):
        found = edit.values(state)[SITE]
    ref.close(found.double(), wanted)


@pytest.mark.parametrize(
    ("vectors", "options", "message"),
    [
        ({}, {}, "at least one site"),
        ({"resid.1": VECTOR}, {}, "at least one site"),
        ({SITE: [1.0]}, {}, "finite floating-point"),
        ({SITE: VECTOR.long()}, {}, "finite floating-point"),
        ({SITE: VECTOR / 0}, {}, "finite floating-point"),
        ({SITE: torch.tensor(2.0)}, {}, "has shape"),
        ({SITE: VECTOR}, {"operation": "subtract"}, "Unknown operation"),
    ],
)
def test_a_malformed_static_edit_is_refused(vectors, options, message):
    with pytest.raises(iv.IntervError, match=message):
        iv.Static(vectors, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reads": iv.Site("resid", 2)}, "computed after"),
        ({"reads": "resid.0"}, "reads= takes a site"),
        ({"bases": {}}, "same sites"),
        ({"bases": {SITE: torch.ones(2, 7)}}, "basis of shape"),
        ({"predictor": []}, "2 coefficients"),
        ({"predictor": [(torch.ones(3, 40), torch.ones(3))]}, "2 coefficients"),
        ({"predictor": [(torch.ones(40, 2), torch.ones(2))]}, "Layer 0"),
        ({"predictor": [(torch.ones(5, 40), torch.ones(1)), (torch.ones(2, 5), torch.ones(2))]}, "Layer 0"),
        ({"predictor": [(torch.ones(5, 40), torch.ones(5)), (torch.ones(2, 4), torch.ones(2))]}, "Layer 1"),
    ],
)
def test_a_malformed_conditional_edit_is_refused(changes, message):
    with pytest.raises(iv.IntervError, match=message):
        conditional(**changes)
