"""A selector picks the same logical tokens however the model is called."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import interv as iv
from tests import zoo
from tests.hooks import reference as ref

SITE, VECTOR = iv.Site("resid", 0), 3 * ref.noise()
SELECTORS = ["last", "answer", "generated", "prompt", "all", 1, (-1, 0)]
MODES = [{}, {"use_cache": False}, {"cache_implementation": "static"}]


def add(at):
    return iv.Static({SITE: VECTOR}, at=at)


def expected(model, row, at, prompt):
    """The row's outputs, and its selected states, under `add(at)`."""
    indices = ref.positions(at, row["input_ids"][0], prompt)
    outputs, states = ref.run(model, row, SITE.layer, indices, lambda state: state + VECTOR)
    return outputs, states[indices]


def kept(states, row):
    return states[SITE][row][states.mask[row]].reshape(-1, zoo.WIDTH)


def check_forward(model, batch, rows, at, prompts, **options):
    with iv.intervene(model, add(at), **options), iv.record(model, SITE, at=at, **options) as states:
        outputs = ref.output(model, ref.positioned(batch))
    for index, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
        wanted, selected = expected(model, row, at, prompt)
        ref.close(outputs[index, batch["attention_mask"][index].bool()], wanted)
        ref.close(kept(states, index), selected)
    assert ref.differs(wanted, ref.output(model, row)[0])


def check_generation(model, batch, rows, at, modes=MODES):
    """Generation in each mode, and teacher forcing, against each row alone."""
    results = []
    for mode in modes:
        with iv.intervene(model, add(at)), iv.record(model, SITE, at=at) as states:
            results.append((*ref.generate(model, batch, **mode), states))
    fed, prompts = results[0][0][:, :-1], [row["input_ids"].shape[1] for row in rows]
    whole = [ref.extended(row, fed[index, None]) for index, row in enumerate(rows)]
    for index, (row, prompt) in enumerate(zip(whole, prompts, strict=True)):
        wanted, selected = expected(model, row, at, prompt)
        for _, logits, states in results:
            ref.close(logits[index], wanted[prompt - 1 :])
            ref.close(kept(states, index), selected)
    check_forward(model, ref.extended(batch, fed), whole, at, prompts, prompt_lengths=prompts)


@pytest.mark.parametrize("at", [at for at in SELECTORS if at != "generated"], ids=str)
def test_a_bare_forward_pass_is_all_prompt(family, at):
    check_forward(*family, at, family.lengths)


@pytest.mark.parametrize("at", SELECTORS, ids=str)
def test_generation_and_teacher_forcing_edit_the_same_tokens(decoder, at):
    check_generation(*decoder, at)


def test_the_image_selector_covers_the_expanded_placeholders(vlm):
    assert (vlm.batch["input_ids"] == ref.IMAGE).sum(dim=1).min() > 1
    check_generation(*vlm, "image")


@pytest.mark.parametrize("lengths", [(1,), (1, 4)], ids=str)
@pytest.mark.parametrize("at", ["last", "answer", "generated", "prompt", "all", 0, 1])
def test_one_token_prompts(llama, lengths, at):
    batch = ref.text(*lengths)
    check_generation(llama.model, batch, ref.unpadded(batch), at)


@pytest.mark.parametrize("at", SELECTORS, ids=str)
def test_a_prefill_in_chunks(llama, at):
    check_generation(*llama, at, modes=[{"prefill_chunk_size": 4}])


@pytest.mark.parametrize("name", [*zoo.TEXT, "bert"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_with_eos_on_either_side(name, side):
    model, _ = zoo.build(name)
    batch = ref.text(2, 5, 9, side=side, filler=2)
    batch["input_ids"][1, 4] = 2
    for at in ("last", "prompt", 1):
        check_forward(model, batch, ref.unpadded(batch), at, [2, 5, 9])


def test_any_positions_are_recorded_in_the_order_given(llama):
    model, batch, rows = llama
    states = [ref.run(model, row, SITE.layer)[1] for row in rows]

    @settings(derandomize=True, max_examples=20, deadline=None, database=None)
    @given(st.lists(st.integers(-3, 2), min_size=1, max_size=3, unique_by=lambda position: position % 3))
    def check(at):
        if any(len({position % length for position in at}) < len(at) for length in llama.lengths):
            return
        with iv.record(model, SITE, at=at) as recorded:
            model(**batch)
        ref.close(recorded[SITE], torch.stack([state[at] for state in states]))

    check()


def test_per_token_values_meet_positions_in_the_order_given(llama):
    model, batch, rows = llama
    values = ref.noise(3, 2, zoo.WIDTH)
    with iv.intervene(model, iv.Static({SITE: values}, at=[2, 0], operation="replace")):
        _, logits = ref.generate(model, batch)
    for row, value, found in zip(rows, values, logits, strict=True):
        ref.close(found[0], ref.run(model, row, SITE.layer, [2, 0], lambda _, value=value: value)[0][-1])


def test_one_token_cannot_fill_two_places(llama):
    with pytest.raises(iv.IntervError, match="one token twice"), iv.record(llama.model, SITE, at=[2, -1]):
        llama.model(**llama.batch)


def test_a_mask_selects_columns(decoder):
    model, batch, _ = decoder
    mask = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    mask[:, -2] = True
    for call in (lambda: ref.output(model, batch), lambda: ref.generate(model, batch, num_beams=2)[1]):
        with iv.intervene(model, add(mask)):
            masked = call()
        with iv.intervene(model, add(-2)):
            assert torch.equal(masked, call())
        assert ref.differs(masked, call())


def test_generate_honours_prompt_lengths(llama):
    model, batch, _ = llama
    with iv.intervene(model, add("last"), prompt_lengths=[length - 1 for length in llama.lengths]):
        _, logits = ref.generate(model, batch)
    with iv.intervene(model, add(-2)):
        ref.close(logits, ref.generate(model, batch)[1])


@pytest.mark.parametrize(
    "at", ["first", [], 1.5, None, True, [True, False], [[0, 1]], torch.zeros(3, 9, dtype=torch.bool)], ids=str
)
def test_what_is_no_selector_is_refused(at):
    with pytest.raises(iv.IntervError, match=r"selector|positions"):
        add(at)


@pytest.mark.parametrize("at", [3, -4, [0, 99]], ids=str)
def test_positions_outside_a_row_are_refused(llama, at):
    with pytest.raises(iv.IntervError, match="out of range"), iv.intervene(llama.model, add(at)):
        llama.model(**llama.batch)


@pytest.mark.parametrize("at", ["generated", "image"])
def test_selecting_nothing_is_an_error(llama, at):
    for context in (iv.intervene(llama.model, add(at)), iv.record(llama.model, SITE, at=at)):
        with pytest.raises(iv.IntervError, match="selected no token"), context:
            llama.model(**llama.batch)


@pytest.mark.parametrize("lengths", [0, 4, [2, 2], 2.5, [[2], [2], [2]], True], ids=str)
def test_prompt_lengths_must_fit(llama, lengths):
    model, batch, _ = llama
    with pytest.raises(iv.IntervError, match="prompt_lengths"), iv.intervene(model, add(0), prompt_lengths=lengths):
        model(**batch)


@pytest.mark.parametrize("call", [ref.output, ref.generate])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (add(torch.ones(2, 6, dtype=torch.bool)), "4 rows, but the mask has 2"),
        (add(torch.ones(4, 5, dtype=torch.bool)), "5 columns"),
        (iv.Static({SITE: ref.noise(2, zoo.WIDTH)}), "4 rows, but the value"),
        (iv.Static({SITE: ref.noise(4, 5, zoo.WIDTH)}, at="prompt"), "covers 5 tokens"),
        (iv.Static({SITE: ref.noise(4, 7, zoo.WIDTH)}, at="prompt"), "covers 7 tokens"),
        (iv.Static({SITE: ref.noise(4, 3, zoo.WIDTH)}, at=[0, 1]), "covers 3 tokens"),
        (iv.Static({SITE: ref.noise(4, 3, zoo.WIDTH)}), "covers 3 tokens"),
    ],
)
def test_masks_and_values_for_another_batch_are_refused(llama, call, edit, message):
    with pytest.raises(iv.IntervError, match=message), iv.intervene(llama.model, edit):
        call(llama.model, ref.text(6, 6, 6, 6))


def test_inputs_whose_tokens_cannot_be_located_are_refused(llama):
    model, batch, _ = llama
    with iv.intervene(model, add("last")):
        with pytest.raises(iv.IntervError, match="cannot be located"):
            model(batch["input_ids"], attention_mask=torch.zeros(3, 1, 9, 9))
        with pytest.raises(iv.IntervError, match="batch axis"):
            model(batch["input_ids"][0])
