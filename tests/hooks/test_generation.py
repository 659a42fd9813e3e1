"""Beams, early stops, caches and the other ways to decode."""

import pytest
import torch

import interv as iv
from tests import zoo
from tests.hooks import reference as ref

SITE, VECTOR = iv.Site("resid", 0), 3 * ref.noise()
WEIGHT, BASIS = ref.noise(2, zoo.WIDTH, seed=1) / 4, ref.noise(2, zoo.WIDTH, seed=2)


def static(at):
    return iv.Static({SITE: VECTOR}, at=at)


def conditional(at):
    return iv.Conditional({SITE: VECTOR}, {SITE: BASIS}, [(WEIGHT, torch.zeros(2))], reads=SITE, at=at)


def predicted(model, row):
    return VECTOR + ref.run(model, row, SITE.layer)[1][-1] @ WEIGHT.T @ BASIS


def by_hand(model, row, tokens, at, vector):
    """The logits from which each of `tokens` is drawn."""
    prompt, whole = row["input_ids"].shape[1], ref.extended(row, tokens[None, :-1])
    indices = ref.positions(at, whole["input_ids"][0], prompt)
    return ref.run(model, whole, SITE.layer, indices, lambda state: state + vector)[0][prompt - 1 :]


def forcing(script, width):
    """A logits processor that makes generate write `script`."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, torch.tensor(script)[:, ids.shape[1] - width, None], 0)

    return force


def cache_of(result):
    """The keyword that passes a result's cache on, which transformers has renamed."""
    name = "cache" if "cache" in result.keys() else "past_key_values"  # noqa: SIM118
    return {name: result[name]}


@pytest.mark.parametrize("at", ["last", "answer", "generated"])
def test_a_conditional_edit_keeps_each_rows_value(decoder, at):
    model, batch, rows = decoder
    with iv.intervene(model, conditional(at)):
        tokens, cached = ref.generate(model, batch)
        _, uncached = ref.generate(model, batch, use_cache=False)
    with iv.intervene(model, conditional(at), prompt_lengths=decoder.lengths):
        forced = ref.output(model, ref.positioned(ref.extended(batch, tokens[:, :-1])))[:, -3:]
    vectors = [predicted(model, row) for row in rows]
    wanted = torch.stack([by_hand(model, rows[i], tokens[i], at, vectors[i]) for i in range(3)])
    assert ref.differs(vectors[0], vectors[1])
    for logits in (cached, uncached, forced):
        ref.close(logits, wanted)


@pytest.mark.parametrize(("kind", "at"), [("rows", "last"), ("rows", "all"), ("conditional", "answer")])
def test_values_follow_beams(decoder, kind, at):
    model, batch, rows = decoder
    vectors = torch.stack([predicted(model, row) for row in rows])
    options = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0, "suppress_tokens": list(range(7))}
    with iv.intervene(model, conditional(at) if kind == "conditional" else iv.Static({SITE: vectors}, at=at)):
        beams = model.generate(**batch, **options, max_new_tokens=3, output_scores=True, return_dict_in_generate=True)
    for index, (tokens, score) in enumerate(zip(beams.sequences[:, -3:], beams.sequences_scores, strict=True)):
        logits = by_hand(model, rows[index // 2], tokens, at, vectors[index // 2])
        ref.close(score, logits.log_softmax(dim=-1)[range(3), tokens].sum())


def test_values_follow_samples(llama):
    model, batch, rows = llama
    vectors = ref.noise(3, zoo.WIDTH)
    with torch.random.fork_rng(), iv.intervene(model, iv.Static({SITE: vectors}, at="answer")):
        torch.manual_seed(0)
        tokens, logits = ref.generate(model, batch, do_sample=True, num_return_sequences=2)
    for index in range(6):
        ref.close(logits[index], by_hand(model, rows[index // 2], tokens[index], "answer", vectors[index // 2]))


def test_under_beams_only_the_prompt_is_recorded(llama):
    model, batch, rows = llama
    with iv.record(model, SITE) as states:
        ref.generate(model, batch, num_beams=2)
    ref.close(states[SITE], torch.stack([ref.run(model, row, SITE.layer)[1][-1] for row in rows]))
    with pytest.raises(iv.IntervError, match="Beam search"), iv.record(model, SITE, at="answer"):
        ref.generate(model, batch, num_beams=2)


@pytest.mark.parametrize("edit", [static, conditional])
def test_calls_in_one_context_are_independent(llama, edit):
    model, _, rows = llama
    with iv.intervene(model, edit("last")), iv.record(model, SITE) as states:
        results = [ref.generate(model, row) for row in rows]
    for row, (tokens, logits), state in zip(rows, results, states[SITE], strict=True):
        vector = VECTOR if edit is static else predicted(model, row)
        ref.close(logits[0], by_hand(model, row, tokens[0], "last", vector))
        ref.close(state, ref.run(model, row, SITE.layer)[1][-1] + vector)


@pytest.mark.parametrize("use_cache", [True, False])
def test_records_mark_the_steps_before_eos(decoder, use_cache):
    model, batch, rows = decoder
    script = [[9, 2, 9, 9], [9, 8, 7, 2], [2, 9, 9, 9]]
    force = forcing(script, batch["input_ids"].shape[1])
    with iv.record(model, SITE, at="generated") as states:
        model.generate(**batch, max_new_tokens=10, logits_processor=[force], use_cache=use_cache)
    assert states.mask.tolist() == [[True, False, False], [True, True, True], [False, False, False]]
    whole = ref.extended(rows[1], torch.tensor([[9, 8, 7]]))
    ref.close(states[SITE][1], ref.run(model, whole, SITE.layer)[1][-3:])


@pytest.mark.parametrize("eos", [2, None])
def test_a_row_ends_when_generate_stops_it_and_not_before(llama, eos):
    model, batch, _ = llama
    script = [[9, 8, 9, 9], [9, 0, 9, 9], [9, 9, 2, 9]]
    options = {"logits_processor": [forcing(script, 9)], "stopping_criteria": [lambda ids, _: ids[:, -1] == 8]}
    with iv.record(model, SITE, at="generated") as states:
        model.generate(**batch, **options, max_new_tokens=4, eos_token_id=eos)
    assert states.mask.tolist() == [[True, False, False], [True, True, True], [True, True, eos is None]]


def test_a_position_that_a_row_never_reaches_is_not_passed_off_as_a_state(llama):
    model, batch = llama.model, ref.text(4, 4)
    with iv.record(model, SITE, at=5) as single, iv.record(model, SITE, at=[5, 50]) as listed:
        model.generate(**batch, max_new_tokens=3, logits_processor=[forcing([[2, 9, 9], [9, 9, 9]], 4)])
    assert listed.mask.tolist() == [[False, False], [True, False]]
    with pytest.raises(iv.IntervError, match="never reached"):
        single[SITE]


@pytest.mark.parametrize("edit", [static("last"), static("answer"), static(-2), conditional("answer")], ids=repr)
def test_a_users_own_decoding_loop(llama, edit):
    model, _, (row, *_) = llama
    with iv.intervene(model, edit):
        tokens, wanted = ref.generate(model, row)

    def loop():
        results = [model(**row)]
        for token in tokens[0, :-1]:
            results.append(model(token.reshape(1, 1), **cache_of(results[-1])))
        return torch.stack([result.logits[:, -1] for result in results], dim=1)

    with iv.intervene(model, edit, prompt_lengths=5):
        ref.close(loop(), wanted)
    with iv.intervene(model, edit):
        if isinstance(edit, iv.Static) and edit.at == "answer":
            ref.close(loop(), wanted)
        else:
            with pytest.raises(iv.IntervError, match="decoding step"):
                loop()


@pytest.mark.parametrize("generating", [False, True])
def test_a_cached_prefix_is_not_taken_for_a_prompt(llama, generating):
    model, _, (_, row, _) = llama
    ids = row["input_ids"]

    def resume(prefix):
        if generating:
            return ref.generate(model, row, **cache_of(prefix))[1][0, 0]
        return model(ids[:, 4:], **cache_of(prefix)).logits[0, -1]

    wanted, prefix = ref.run(model, row, SITE.layer, [8], lambda state: state + VECTOR)[0][-1], model(ids[:, :4])
    with iv.intervene(model, static("last")):
        ref.close(resume(prefix), wanted)
        with pytest.raises(iv.IntervError, match="shared prefix"):
            resume(model(ids[:, :4]))


def test_generating_from_embeddings(llama):
    model, batch, _ = llama
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    with iv.intervene(model, static("last")):
        found = ref.generate(model, {"inputs_embeds": embeddings, "attention_mask": batch["attention_mask"]})
        ref.close(found, ref.generate(model, batch))


def test_assisted_generation_gives_the_greedy_logits(llama):
    model, _, (row, *_) = llama
    with iv.intervene(model, conditional("last")):
        ref.close(ref.generate(model, row, 5, assistant_model=zoo.build("llama")[0]), ref.generate(model, row, 5))


def test_padding_without_a_mask_is_found_or_refused(llama):
    model, batch, _ = llama
    bare = {"input_ids": batch["input_ids"]}
    with iv.intervene(model, static(1)):
        ref.close(ref.generate(model, bare), ref.generate(model, batch))
        with pytest.raises(iv.IntervError, match="Pass attention_mask"):
            ref.generate(model, bare, cache_implementation="static")


def test_generation_that_hides_its_prompt_is_refused():
    model, row = zoo.build("llama")[0], ref.text(5)
    early = model.generate
    with ref.untouched(model), iv.intervene(model, static("last")):
        with pytest.raises(iv.IntervError, match="before the with block"):
            early(**row, max_new_tokens=3, use_cache=False)
        with pytest.raises(iv.IntervError, match="guidance_scale"):
            ref.generate(model, row, guidance_scale=2.0)
        with pytest.raises(iv.IntervError, match="second sequence"):
            ref.generate(model, row, logits_processor=[lambda ids, scores: scores - model(ids[:, -2:]).logits[:, -1]])
        with pytest.raises(iv.IntervError, match="inside generate"):
            ref.generate(model, row, assistant_model=model)
