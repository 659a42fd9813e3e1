"""Contexts leave nothing behind, compose in a stated order, and never silently do nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import interv as iv
from tests import zoo
from tests.hooks import reference as ref

SITE, VECTOR = iv.Site("resid", 1), 3 * ref.noise()
ADD = iv.Static({SITE: VECTOR}, at="all")
DOUBLE = iv.Static({SITE: torch.full((zoo.WIDTH,), 2.0)}, at="all", operation="rescale")


def by_hand(model, row, change):
    return ref.run(model, row, SITE.layer, slice(None), change)[0][None]


class Failing(iv.Static):
    def __init__(self, error, after):
        super().__init__({SITE: VECTOR}, at="all")
        self.error, self.remaining = error, after

    def combine(self, activation, value):
        self.remaining -= 1
        if self.remaining < 0:
            raise self.error
        return super().combine(activation, value)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_mid_generation_leaves_no_hook(decoder, error):
    model, batch, _ = decoder
    plain = ref.output(model, batch)
    with ref.untouched(model), pytest.raises(error), iv.record(model, SITE), iv.intervene(model, Failing(error, 2)):
        ref.generate(model, batch, 4)
    assert torch.equal(ref.output(model, batch), plain)
    with iv.intervene(model, ADD):
        assert ref.differs(ref.output(model, batch), plain)


def test_users_hooks_stay_and_see_the_edit():
    model, row, seen = zoo.build("llama")[0], ref.text(5), []
    ref.blocks(model)[1].register_forward_hook(lambda _module, _args, state: seen.append(state))
    own = model.generate = model.generate
    hidden = model(**row, output_hidden_states=True).hidden_states[2]
    with ref.untouched(model), iv.intervene(model, ADD):
        ref.close(model(**row, output_hidden_states=True).hidden_states[2], hidden + VECTOR)
    model(**row)
    ref.close(seen, [hidden, hidden + VECTOR, hidden])
    assert model.generate is own


def test_edits_apply_outermost_first_and_records_see_them_all(llama):
    model, _, (row, *_) = llama
    wanted, state = ref.run(model, row, SITE.layer, slice(None), lambda state: 2 * (state + VECTOR))
    with iv.record(model, SITE) as states, iv.intervene(model, ADD, DOUBLE):
        ref.close(ref.output(model, row)[0], wanted)
    ref.close(states[SITE][0], state[-1])
    with iv.intervene(model, DOUBLE):
        with iv.intervene(model, ADD):
            inner = ref.output(model, row)
        outer = ref.output(model, row)
    ref.close(inner, by_hand(model, row, lambda state: 2 * state + VECTOR))
    ref.close(outer, by_hand(model, row, lambda state: 2 * state))


def test_contexts_may_close_in_any_order(llama):
    model, _, (row, *_) = llama
    first, second, third = (iv.intervene(model, edit) for edit in (ADD, DOUBLE, ADD))
    with ref.untouched(model):
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None), third.__enter__()
        found = ref.output(model, row)
        second.__exit__(None, None, None), third.__exit__(None, None, None)
    ref.close(found, by_hand(model, row, lambda state: 2 * state + VECTOR))


def test_a_context_opened_between_steps_does_not_lose_the_prompt(llama):
    model, batch, _ = llama

    def peek(_ids, scores):
        with iv.record(model, SITE):
            return scores

    with iv.intervene(model, iv.Static({iv.Site("resid", 0): VECTOR})):
        ref.close(ref.generate(model, batch, logits_processor=[peek]), ref.generate(model, batch))


def test_a_second_thread_is_refused_and_disturbs_nothing():
    model, row, errors = zoo.build("llama")[0], ref.text(5), []
    wanted = by_hand(model, row, lambda state: state + VECTOR)

    def steer():
        with iv.intervene(model, DOUBLE):
            return ref.output(model, row)

    def meddle(*_):
        calls = (steer, lambda: model(**row), lambda: ref.generate(model, row))
        errors.extend(pool.submit(call).exception(timeout=30) for call in calls)

    with ThreadPoolExecutor(1) as pool:
        with iv.intervene(model, ADD), ref.blocks(model)[0].register_forward_hook(meddle):
            ref.close(ref.output(model, row), wanted)
        assert [isinstance(error, iv.IntervError) and "Another thread" in str(error) for error in errors] == [True] * 3
        ref.close(pool.submit(steer).result(), by_hand(model, row, lambda state: 2 * state))


def test_a_compiled_model_is_steered_and_then_restored():
    model, row = zoo.build("llama", num_hidden_layers=2)[0], ref.text(5)
    compiled = torch.compile(model, backend="eager")
    plain = ref.output(compiled, row)
    with iv.intervene(compiled, ADD):
        steered = ref.output(compiled, row)
    ref.close(steered, by_hand(model, row, lambda state: state + VECTOR))
    assert ref.differs(steered, plain)
    assert torch.equal(ref.output(compiled, row), plain)


def test_calling_a_part_of_the_model_is_refused_even_after_a_failed_pass(llama):
    model, _, (row, *_) = llama
    with iv.intervene(model, iv.Static({iv.Site("mlp", 1): VECTOR})):
        with pytest.raises(IndexError):
            model(row["input_ids"] + 9999)
        with pytest.raises(iv.IntervError, match="called directly"):
            ref.blocks(model)[1].mlp(ref.noise(1, 5, zoo.WIDTH))


def test_a_site_that_the_model_skips_is_an_error():
    model, _ = zoo.build("llama")
    model.config.num_hidden_layers = 1
    with pytest.raises(iv.IntervError, match=r'without computing Site\("resid", 1\)'), iv.intervene(model, ADD):
        model(**ref.text(5))


def test_a_site_that_is_computed_in_chunks_is_refused():
    model, _ = zoo.build("bert", chunk_size_feed_forward=2)
    with pytest.raises(iv.IntervError, match="tokens are unknown"), iv.record(model, iv.Site("mlp", 0), at=0):
        model(**ref.text(6))


@pytest.mark.parametrize(
    ("edits", "message"),
    [((), "at least one"), (({SITE: VECTOR},), "Expected an"), ((ADD, iv.Static({SITE: torch.ones(1)})), "width 40")],
)
def test_unusable_edits_are_refused_before_any_hook(llama, edits, message):
    with ref.untouched(llama.model), pytest.raises(iv.IntervError, match=message):
        iv.intervene(llama.model, *edits).__enter__()
