"""What all retrievers promise, and each baseline against its formula."""

import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import interv as iv
from retrieval.baselines.dpp import greedy_map
from retrieval.baselines.mlsm import layer_weights
from retrieval.catalog import BASELINES
from retrieval.pool import Pool
from retrieval.vectors import nearest, unit
from tests import zoo
from tests.retrieval import cases
from tests.retrieval.cases import at, contents, cosines, ids, pool, scores

EMBEDDER = SimpleNamespace(
    tokenizer=cases.encoder().tokenizer,
    max_seq_length=cases.WINDOW,
    device=torch.device("cpu"),
    encode=lambda texts, prompt, **_: at("bert", [(prompt or "") + text for text in texts], [1]),
)
EXAMPLES, QUERIES = pool(40, images=True), pool(5, seed=1, images=True)
INPUTS, ASKED = ([each.input for each in part] for part in (EXAMPLES, QUERIES))


def build(examples, name, **options):
    if name in ("sbert", "rices-text", "mmices"):
        options["embedder"] = EMBEDDER
    if name in ("epr", "ceil"):
        options |= {"model": zoo.build("llama"), "anchors": 4, "candidates": 4, "epochs": 1}
        options |= {"subsets": 3, "size": 2, "set_epochs": 1} if name == "ceil" else {}
    if name in ("bert", "dpp", "mlsm", "epr", "ceil", "ttf"):
        options["encoder"] = cases.encoder()
    return cases.build(examples, name, **options)


@pytest.mark.parametrize("name", ["cora", *BASELINES])
def test_the_contract(name):
    examples = [*EXAMPLES, replace(EXAMPLES[0], output="other"), EXAMPLES[1]]
    retriever = build(examples, name)
    found = retriever.search(QUERIES, 7)
    assert found.ids.shape == found.scores.shape == (5, 7)
    for hits in found:
        assert len({hit.id for hit in hits}) == 7 and all(examples[hit.id] is hit.example for hit in hits)
        assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    assert contents(build(examples[::-1], name).search(QUERIES, 7)) == contents(found)
    assert retriever.demos(QUERIES[2], 7) == [hit.example for hit in found[2]][::-1]
    assert set(map(id, retriever.demos(QUERIES, 7))) >= {id(hits[0].example) for hits in found}
    assert sorted(ids(retriever.search(examples[:1], 99, exclude_self=True))[0]) == [*range(1, 40), 41]
    assert build(examples[:1], name).search(examples[:2], exclude_self=True).ids.shape == (2, 0)
    assert len(retriever.search([])) == 0
    for bad, message in (((QUERIES, 0), "k is a whole number"), (("a red",), "is a list"), (([""],), "no input")):
        with pytest.raises(iv.IntervError, match=message):
            retriever.search(*bad)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 99), st.integers(1, 60), st.integers(1, 70))
def test_search_is_brute_force_with_stable_ties(seed, count, k):
    random = np.random.default_rng(seed)
    kinds = unit(random.normal(size=(6, 37)) * np.arange(6)[:, None])  # one of them is zero
    vectors, barred = kinds[random.integers(6, size=count)], random.permutation(count)[:3]
    examples = Pool.of([str(row % 7) for row in range(count)], "pool")
    for query, (rows, _) in zip(kinds, nearest(examples, vectors, kinds, k, [barred] * 6), strict=True):
        exact = [math.fsum(each.astype(float) * query) for each in vectors]
        order = sorted(set(range(count)) - set(barred), key=lambda i: (-exact[i], examples.keys["example"][i], i))
        assert rows.tolist() == order[:k]


def test_random_draws_differ_by_query_and_seed():
    first = build(EXAMPLES, "random").search(QUERIES, 5)
    assert len({tuple(row) for row in ids(first)}) == 5
    assert ids(build(EXAMPLES, "random", seed=1).search(QUERIES, 5)) != ids(first)


def test_bm25():
    documents = [Counter(text.split()) for text in INPUTS]
    mean = np.mean([each.total() for each in documents])

    def score(word, document):
        having = sum(word in each for each in documents)
        weight = math.log(1 + (40 - having + 0.5) / (having + 0.5))
        return weight * document[word] / (document[word] + 1.5 * (0.25 + 0.75 * document.total() / mean))

    asked = [*ASKED, "unseen", "RED red"]
    expected = [[sum(score(word, each) for word in text.lower().split()) for each in documents] for text in asked]
    np.testing.assert_allclose(scores(build(EXAMPLES, "bm25"), asked), expected, atol=1e-6)


def test_the_dense_baselines_are_cosines():
    texts, images = at("bert", INPUTS, [1]), cosines(cases.visual("clip", QUERIES), cases.visual("clip", EXAMPLES))
    for retriever, expected in (
        (build(EXAMPLES, "bert"), cosines(at("bert", ASKED, [-1]), at("bert", INPUTS, [-1]))),
        (build(EXAMPLES, "sbert", prompt="up "), cosines(at("bert", [f"up {text}" for text in ASKED], [1]), texts)),
        (build(EXAMPLES, "rices-image"), images),
    ):
        np.testing.assert_allclose(scores(retriever, QUERIES), expected, atol=1e-5)
    by_text = cosines(at("bert", ASKED, [1]), texts)
    expected = [sorted(a.argsort()[-9:], key=lambda row: -b[row])[:3] for a, b in zip(images, by_text, strict=True)]
    assert ids(build(EXAMPLES, "mmices", candidates=9).search(QUERIES, 3)) == expected


def test_dpp_picks_raise_the_determinant_most():
    vectors = unit(at("bert", INPUTS, [-1])).astype(float)
    relevance = (1 + cosines(at("bert", ASKED[:1], [-1]), vectors)[0]) / 2
    weights = np.exp((relevance - relevance.max()) / (2 * 0.05))
    kernel, picks = np.outer(weights, weights) * (1 + vectors @ vectors.T) / 2, []
    for _ in range(6):
        picks.append(max(set(range(40)) - set(picks), key=lambda i: np.linalg.det(kernel[[*picks, i]][:, [*picks, i]])))
    assert ids(build(EXAMPLES, "dpp").search(ASKED[:1], 6)) == [sorted(picks, key=lambda row: -relevance[row])]
    assert set(picks) != set(relevance.argsort()[-6:])
    assert greedy_map(np.ones((4, 4)), 3) == [0, 1, 2]


def test_mlsm_weighs_down_the_layer_that_disagrees():
    random = torch.Generator().manual_seed(0)
    sample = 0.03 * torch.randn(8, 2, 320, generator=random, dtype=torch.float64)[:, [0, 0, 1]]
    weights = layer_weights(sample[..., 64:], sample[..., :64])
    assert weights[:, 2].mean() < 0.15
    torch.testing.assert_close(layer_weights(sample[3:4, :, 64:], sample[3:4, :, :64]), weights[3:4])
    with torch.inference_mode():
        retriever = build(EXAMPLES, "mlsm")
        found = scores(retriever, ASKED[:1])[0]
    by_layer = np.array([cosines(at("bert", ASKED[:1], [n]), at("bert", INPUTS, [n]))[0] for n in retriever.layers])
    mix, error, *_ = np.linalg.lstsq(by_layer.T, found, rcond=None)
    assert error < 1e-9 and mix.sum() == pytest.approx(1, abs=1e-3)
