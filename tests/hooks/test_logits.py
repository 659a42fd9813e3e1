import copy
from dataclasses import replace

import pytest
import torch

import interv as iv
from tests import zoo
from tests.hooks import reference as ref
from tests.hooks.eager import HEADS, LAYER, SITE, by_hand


def check_reads_and_edits(model, batch, rows, at, head):
    site, width = replace(SITE, head=head), batch["input_ids"].shape[1]
    heads = slice(None) if head is None else head
    values = 3 * ref.noise(len(rows), HEADS, width)
    edit = iv.Static({site: values[:, heads]}, at=at)
    ref.output(model, batch)  # LLaVA's first pass leaves hooks of transformers' own
    with ref.untouched(model), iv.intervene(model, edit), iv.record(model, site, at="all") as states:
        outputs = ref.output(model, ref.positioned(batch))
    for index, (row, real) in enumerate(zip(rows, batch["attention_mask"].bool(), strict=True)):
        ids, added = row["input_ids"][0], torch.zeros(HEADS, int(real.sum()))
        added[heads] = values[index][:, real][heads]
        output, logits = by_hand(model, row, ref.positions(at, ids, len(ids)), lambda x, added=added: x + added)
        ref.close(outputs[index][real], output)
        ref.close(states[site][index][real][..., real], logits[:, heads])
        assert ref.differs(output, ref.output(model, row)[0])


@pytest.mark.parametrize(("at", "head"), [("last", None), ("all", 3), ([1, -1], None)])
@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_reads_and_edits_equal_the_reference(family, kernel, at, head):
    model = copy.deepcopy(family.model)
    model.set_attn_implementation("eager" if model.config.model_type == "gemma2" else kernel)  # SDPA has no soft cap
    check_reads_and_edits(model, family.batch, family.rows, at, head)


@pytest.mark.parametrize("lengths", [(12, 12), (4, 12, 9)])
@pytest.mark.parametrize("name", ["mistral", "gpt2", "bert"])
def test_without_padding_and_with_it_on_the_right(name, lengths):
    batch = ref.text(*lengths, side="right")
    check_reads_and_edits(zoo.build(name)[0], batch, ref.unpadded(batch), "last", None)


def test_a_record_changes_nothing(family):
    with iv.record(family.model, iv.sites(family.model, "attn_logits")) as states:
        recorded = ref.output(family.model, family.batch)
    assert torch.equal(recorded, ref.output(family.model, family.batch))
    assert states[SITE].shape == (3, HEADS, family.batch["input_ids"].shape[1])


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_masked_keys_stay_masked(kernel):
    model, batch = zoo.build("mistral")[0], ref.text(12, 9)
    model.set_attn_implementation(kernel)
    with iv.record(model, SITE, at="all") as states:
        plain = ref.output(model, batch)
    behind, real = torch.arange(12)[:, None] - torch.arange(12), batch["attention_mask"].bool()
    visible = (behind >= 0) & (behind < 7) & real[:, None]
    assert torch.equal(states.visible(SITE)[real], visible[real])
    with iv.intervene(model, iv.Static({SITE: (50.0 * ~visible)[:, :, None].expand(-1, -1, HEADS, -1)}, at="all")):
        ref.close(ref.output(model, batch)[real], plain[real])


def test_masking_every_visible_key_does_not_show_later_ones(llama):
    lowest, outputs = torch.full((HEADS, 1), torch.finfo().min), []
    for last in (8, 9):
        with iv.intervene(llama.model, iv.Static({SITE: lowest}, at="all")):
            outputs.append(ref.output(llama.model, ref.extended(llama.batch, torch.full((3, 1), last)))[:, -4:-1])
    ref.close(*outputs)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
@pytest.mark.parametrize("lengths", [(5, 9), (6,)])
def test_generation_equals_teacher_forcing(name, lengths, options):
    model, batch = zoo.build(name)[0], ref.text(*lengths)
    values = 3 * ref.noise(HEADS, max(lengths))
    with iv.intervene(model, iv.Static({SITE: values}, at="answer")), iv.record(model, SITE, at="answer") as states:
        tokens, outputs = ref.generate(model, batch, steps=4, **options)
    for index, (row, length) in enumerate(zip(ref.unpadded(batch), lengths, strict=True)):
        added = torch.nn.functional.pad(values[:, -length:], (0, 3))  # generated keys are left alone
        answer, whole = list(range(length - 1, length + 3)), ref.extended(row, tokens[index : index + 1, :-1])
        output, logits = by_hand(model, whole, answer, lambda x, added=added: x + added)
        ref.close(outputs[index], output[answer])
        seen = states.visible(SITE)[index, :, None, -length - 3 :]
        assert seen.sum(dim=2).flatten().tolist() == [min(n + 1, 7 if name == "mistral" else 99) for n in answer]
        ref.close(states[SITE][index, ..., -length - 3 :] * seen, logits[answer] * seen)


def test_a_record_patched_back_changes_nothing_and_a_temperature_does(llama):
    model, batch = llama.model, llama.batch
    with iv.record(model, SITE, at="all") as states:
        plain = ref.output(model, batch)
    real = batch["attention_mask"].bool()
    with iv.intervene(model, iv.Static({SITE: states[SITE]}, at="all", operation="replace")):
        ref.close(ref.output(model, batch)[real], plain[real])
    gains = torch.tensor([[0.0], [1], [2], [-1]])
    with iv.intervene(model, iv.Static({SITE: gains}, at="all", operation="rescale")):
        output = ref.output(model, llama.rows[1])[0]
    ref.close(output, by_hand(model, llama.rows[1], slice(None), lambda logits: logits * gains)[0])


def test_contexts_on_different_tokens_share_a_layer(llama):
    model, row = llama.model, llama.rows[1]
    one, other = ref.noise(HEADS, 9), ref.noise(9, seed=1)

    def change(logits):
        logits[3] += one
        logits[8, 2] *= other
        return logits

    outer, inner = iv.Static({SITE: one}, at=3), iv.Static({replace(SITE, head=2): other}, operation="rescale")
    with iv.record(model, SITE, at=[8, 5]) as states, iv.intervene(model, outer), iv.intervene(model, inner):
        actual = ref.output(model, row)[0]
    output, logits = by_hand(model, row, slice(None), change)
    ref.close(actual, output)
    ref.close(states[SITE][0], logits[[8, 5]])


def test_reported_attention_weights_show_the_edit(llama):
    model = copy.deepcopy(llama.model)
    model.set_attn_implementation("eager")
    with iv.intervene(model, iv.Static({SITE: torch.zeros(HEADS, 1)}, operation="replace")):
        weights = model(**llama.rows[0], output_attentions=True).attentions[LAYER][0]
    ref.close(weights[:, -1], torch.full((HEADS, 5), 0.2))
    assert ref.differs(weights[:, -2, :4], 0.25)


def test_a_value_can_be_trained_from_zero(llama):
    value = torch.nn.Parameter(torch.zeros(HEADS, 9))
    with iv.intervene(llama.model, iv.Static({SITE: value})):
        llama.model(**llama.batch).logits[:, -1, 7].sum().backward()
    assert value.grad.isfinite().all() and value.grad.abs().min() > 0


def test_last_token_rows_need_no_square_matrix():
    model, length = zoo.build("llama")[0], 600
    with (
        torch.profiler.profile(record_shapes=True) as profile,
        iv.intervene(model, iv.Static({SITE: torch.ones(4, 1)})),
    ):
        ref.output(model, ref.text(length))
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [1, 1, HEADS, length] in shapes
    assert not [shape for shape in shapes if shape.count(length) > 1]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (torch.ones(9), {}, r"Give \[head, key\]"),
        (torch.ones(3, 9), {}, "has 4 heads"),
        (torch.ones(4, 8), {}, "covers 8 keys"),
        (torch.ones(4, 10), {}, "covers 10 keys"),
        (torch.ones(4, 9), {"operation": "add_renorm"}, "no norm"),
    ],
)
def test_values_that_do_not_fit_are_refused(llama, value, options, message):
    refused = pytest.raises(iv.IntervError, match=message)
    with ref.untouched(llama.model), refused, iv.intervene(llama.model, iv.Static({SITE: value}, **options)):
        llama.model(**llama.batch)


def test_a_kernel_without_tensor_masks_is_refused():
    model = zoo.build("llama")[0]
    model.config._attn_implementation_internal = "flash_attention_2"
    with ref.untouched(model), pytest.raises(iv.IntervError, match="sdpa"), iv.record(model, SITE):
        pass
