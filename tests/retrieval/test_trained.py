import copy
from itertools import combinations

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import interv as iv
import retrieval as rt
from interv.progress import Stages
from retrieval.baselines import ceil, epr
from retrieval.baselines.feedback import answer_losses, open_judge
from tests import zoo
from tests.retrieval import cases
from tests.retrieval.cases import build, pool


@torch.no_grad()
def test_feedback_is_the_answers_mean_loss_in_each_prompt_alone():
    (model, tokenizer), examples = zoo.build("llama"), pool(6)
    anchors, sets = np.array([0, 3]), np.array([[[1, 2], [4, 5]], [[1, 2], [2, 1]]])
    found = answer_losses(
        open_judge((model, tokenizer), "{input} {output}\n"), examples, anchors, sets, Stages(shown=False)
    )
    for anchor, number in np.ndindex(2, 2):
        rows = [*sets[anchor, number][::-1], anchors[anchor]]
        ids = tokenizer(
            "".join(f"{examples[r].input} {examples[r].output}\n" for r in rows), return_tensors="pt"
        ).input_ids
        assert found[anchor, number] == pytest.approx(
            float(cross_entropy(model(ids).logits[0, -3:-1], ids[0, -2:])), abs=1e-4
        )


def test_ceils_scores_and_loss_are_their_formulas():
    vectors = normalize(torch.randn(13, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64))
    query, sets = vectors[0], vectors[1:].view(4, 3, 8)
    weights = ((1 + sets @ query) / 2 / (2 * 0.1)).exp()
    expected = (weights[:, :, None] * weights[:, None] * (1 + sets @ sets.mT) / 2).logdet()
    torch.testing.assert_close(ceil.log_determinants(query[None], sets[None], 0.1)[0], expected, atol=1e-4, rtol=0)
    scaled = (expected - expected.min()) / (expected.max() - expected.min())
    pairs = [max(0, (j - i) / 4 - scaled[i] + scaled[j]) / (4 - j + i) for i, j in combinations(range(4), 2)]
    assert ceil.ranking_loss(expected[None]) == pytest.approx(sum(pairs))


def kind(example):
    return example.input.split()[1] in zoo.WORDS[:8]


def agreement(retriever):
    queries, retriever.candidates = pool(60, seed=1), 4  # which leaves CEIL no room to seek variety
    return np.mean(
        [
            kind(hit.example) == kind(q)
            for hits, q in zip(retriever.search(queries, 4), queries, strict=True)
            for hit in hits
        ]
    )


def likes_its_own_kind(_, examples, anchors, sets, __):
    kinds = np.array(list(map(kind, examples)))
    return (kinds[sets] != kinds[anchors][:, None, None]).mean(axis=2)


def test_epr_learns_a_planted_preference_and_leaves_the_encoder_alone(monkeypatch):
    monkeypatch.setattr(epr, "answer_losses", likes_its_own_kind)
    before, examples = copy.deepcopy(cases.encoder().model.state_dict()), pool(200, 1)
    with torch.inference_mode():
        retriever = build(examples, "epr", model=zoo.build("llama"), rate=3e-3, epochs=30, candidates=20)
    assert agreement(retriever) > agreement(build(examples, "bert")) + 0.15
    torch.testing.assert_close(cases.encoder().model.state_dict(), before, rtol=0, atol=0)


def test_ceils_second_stage_moves_the_queries_and_not_the_pool(monkeypatch):
    for module in (epr, ceil):
        monkeypatch.setattr(module, "answer_losses", likes_its_own_kind)
    options = {"model": zoo.build("llama"), "rate": 1e-3, "epochs": 1, "candidates": 4, "subsets": 12, "size": 2}
    trained = build(pool(200), "ceil", **options)
    monkeypatch.setattr(ceil.CEIL, "_tune_queries", lambda *_: None)
    untrained = build(pool(200), "ceil", **options)
    np.testing.assert_array_equal(trained.vectors, untrained.vectors)
    assert agreement(trained) > agreement(untrained) + 0.1


def test_feedback_that_overflows_is_refused():
    model, tokenizer = zoo.build("llama")
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(iv.IntervError, match="overflows"):
        build(pool(5), "epr", model=(model, tokenizer))
    with pytest.raises(iv.IntervError, match="Pass model="):
        build(pool(5), "epr", model=model)


@pytest.mark.parametrize("distinct", [False, True])
def test_ttf_learns_the_outputs(distinct):
    examples = [iv.Example(e.input, f"{kind(e)} {kind(e)}" + f" {n}" * distinct) for n, e in enumerate(pool(200))]
    assert agreement(build(examples, "ttf", epochs=12, rate=3e-3)) > agreement(build(examples, "bert")) + 0.15


def test_a_comparison_lends_its_model_and_a_build_needs_one():
    options = {"encoder": cases.encoder(), "anchors": 8, "candidates": 4, "epochs": 2, "rate": 1e-2}
    loaded, queries, template = zoo.build("llama"), pool(4, seed=1), "{input} {output}\n"
    result = rt.compare(*loaded, pool(30), queries, retrievers={"epr": options}, k=2, template=template, progress=False)
    expected = build(pool(30), "epr", model=loaded, template=template, **options).search(queries, 2).ids
    assert result.trial("epr").demos == expected[:, ::-1].tolist()
    with pytest.raises(iv.IntervError, match="Pass model="):
        build(pool(30), "epr")
