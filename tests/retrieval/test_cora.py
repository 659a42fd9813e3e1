"""What an index computes, against the equations."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import interv as iv
import retrieval as rt
from retrieval.cora import bases
from retrieval.cora.layers import cka, representatives
from retrieval.cora.moments import gather
from tests.retrieval import cases
from tests.retrieval.cases import at, build, contents, cosines, fitted, pool, scores, standard

QUERIES = cases.texts(12, seed=1)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", *cases.DUAL])
@pytest.mark.parametrize("options", [{"batch_tokens": 1}, {"batch_tokens": 30}, {"remember": True}])
def test_states_are_those_of_each_text_alone(family, options):
    model, processor = cases.parts(family)
    found = rt.Encoder(model.train(), processor, **options).texts(QUERIES, [3, 0])
    np.testing.assert_allclose(found.reshape(12, -1), at(family, QUERIES, [3, 0]), atol=2e-5)
    assert model.training and not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("options", [{"chunk": 7}, {"chunk": 64, "spill": False}, {}, {"ridge": 30}])
@pytest.mark.parametrize(("outputs", "rank"), [(4, 3), (30, 16), (200, 16)])
def test_the_papers_method_is_its_equations(outputs, rank, options):
    examples = pool(200, outputs)
    index = build(examples, method="paper", rank=rank, **options)
    x, y = (at("bert", [getattr(each, part) for each in examples], index.layers) for part in ("input", "output"))
    basis = np.linalg.svd(fitted(x, y, options.get("ridge", 1e-6)))[2][:rank].T
    expected = cosines(standard(at("bert", QUERIES, index.layers), x) @ basis, standard(x) @ basis)
    np.testing.assert_allclose(scores(index, QUERIES), expected, atol=2e-4)


@pytest.mark.parametrize("family", cases.DUAL)
@pytest.mark.parametrize("variant", ["full", "input-only", "target-only", "layerwise-target", "text-only"])
def test_the_multimodal_variants_are_their_equations(family, variant):
    examples, queries = pool(90, 30, images=True), pool(6, seed=1, images=True)
    index = build(examples, encoder=cases.encoder(family), method="paper", variant=variant, rank=9, chunk=32)
    layerwise = variant in ("layerwise-target", "text-only")
    x, q = (at(family, [each.input for each in part], index.layers) for part in (examples, queries))
    c, v = at(family, [e.output for e in examples], index.layers if layerwise else [-1]), cases.visual(family, examples)
    h = fitted(x, c if variant in ("input-only", "text-only") else np.hstack([c, v]))
    if variant not in ("target-only", "text-only"):
        h, x, q = np.hstack([h, standard(v)]), np.hstack([x, v]), np.hstack([q, cases.visual(family, queries)])
    basis = np.linalg.svd(h)[2][:9].T
    np.testing.assert_allclose(scores(index, queries), cosines(standard(q, x) @ basis, standard(x) @ basis), atol=2e-4)


def test_the_default_is_a_ridge_prediction_beside_the_input():
    examples = pool(200)
    index = build(examples, rank=20, chunk=50)
    x, y = (at("bert", [getattr(each, part) for each in examples], index.layers) for part in ("input", "output"))
    q, x, y = standard(at("bert", QUERIES, index.layers), x), standard(x), standard(y)

    def solved(strength):
        return np.linalg.solve(x.T @ x + 200 * strength * np.eye(x.shape[1]), x.T)

    def error(strength):
        hat = x @ solved(strength)
        return np.square(y - hat @ y).sum() / (199 - hat.trace()) ** 2

    assert index.space.strength == min(bases._STRENGTHS, key=error)
    own = np.eye(x.shape[1]) * bases.INPUT_SHARE**0.5 / np.linalg.norm(x)
    both = np.hstack([solved(index.space.strength) @ y / np.linalg.norm(y), own])
    basis = both @ np.linalg.svd(x @ both)[2][:20].T
    np.testing.assert_allclose(scores(index, QUERIES), cosines(q @ basis, x @ basis), atol=2e-4)


def test_a_faint_direction_that_decides_the_output_is_found():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=400)
    x = random.normal(size=(400, 5)) @ random.normal(size=(5, 60)) + 0.3 * random.normal(size=(400, 60))
    x += 0.15 * np.outer(labels, random.normal(size=60))
    moments = gather([(x[:300], np.eye(2)[labels[:300]])])

    def agreement(basis):
        placed = (x - moments.mean) * moments.scale @ basis
        return (labels[cosines(placed[300:], placed[:300]).argsort()[:, -20:]] == labels[300:, None]).mean()

    assert (
        agreement(bases.predicted(moments, 16, 2)[0]) > 0.9 > 0.65 > agreement(bases.leading(moments.xx, moments, 16))
    )


def test_without_conditioning_it_is_pca_and_keeps_less_energy():
    examples = pool(200, 30)
    plain, paper = (build(examples, method="paper", rank=8, energy=True, conditioning=c) for c in (False, True))
    x, y = (at("bert", [getattr(each, part) for each in examples], plain.layers) for part in ("input", "output"))
    basis, h = np.linalg.svd(standard(x))[2][:8].T, fitted(x, y)
    expected = cosines(standard(at("bert", QUERIES, plain.layers), x) @ basis, standard(x) @ basis)
    np.testing.assert_allclose(scores(plain, QUERIES), expected, atol=2e-4)
    energy, whole = paper.retained_energy, np.square(h).sum()
    assert energy["index"] == pytest.approx(np.square(np.linalg.svd(h)[1][:8]).sum() / whole, abs=1e-4)
    assert energy["unconditioned"] == pytest.approx(np.square(h @ basis).sum() / whole, abs=1e-4)
    assert energy["random"] == pytest.approx(8 / x.shape[1], abs=0.03)


@pytest.mark.parametrize("method", ["default", "paper"])
@pytest.mark.parametrize(("count", "outputs"), [(200, 1), (200, 2), (200, 200), (30, 30)])
def test_neither_order_nor_chunks_change_the_results(count, outputs, method):
    examples = pool(count, outputs)
    examples += [replace(examples[0], output=examples[1].output), examples[2]]
    shuffled = [examples[row] for row in np.random.default_rng(0).permutation(len(examples))]
    options = {"method": method, "rank": 64, "calibration": 50}
    first, *others = build(examples, **options), build(shuffled, **options), build(examples, chunk=9, **options)
    for other in others:
        assert contents(other.search(QUERIES)) == contents(first.search(QUERIES))


def test_encoding_twice_in_low_precision_invents_no_outputs():
    model, tokenizer = cases.parts("bert")
    examples = [replace(each, output=each.output + " up" * len(each.output)) for each in pool(100, 3)]
    options = {"encoder": rt.Encoder(model.bfloat16(), tokenizer), "method": "paper", "rank": 16, "chunk": 8}
    ours, theirs = (build(examples, layers=[0, 2], spill=spill, **options) for spill in (False, True))
    np.testing.assert_allclose(scores(ours, QUERIES), scores(theirs, QUERIES), atol=1e-3)


def test_working_memory_does_not_follow_the_features(monkeypatch):
    monkeypatch.setattr("retrieval.memo._IN_MEMORY", 1000)

    def peak(count):
        examples = pool(count)
        tracemalloc.start()
        build(examples, rank=4, layers=range(5), chunk=32)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(50)
    assert (peak(2500) - peak(500)) / 2000 < 0.5 * (5 * 40 * 4)  # bytes: one example's features


def test_shuffled_images_no_longer_find_their_own():
    examples = [replace(each, input="") for each in pool(40, images=True)]

    def found(variant):
        return sum(hits[0].id == row for row, hits in enumerate(build(examples, variant=variant).search(examples, 1)))

    assert found("full") == 40 and found("shuffled-visual") < 5


def test_cka_and_its_clusters():
    random = np.random.default_rng(0)
    sources = random.normal(size=(3, 300, 6))
    noise = [(0, 0.3), (0, 0), (0, 0.3), (1, 0.1), (1, 0.2), (2, 0.3), (2, 0.3), (2, 0)]
    layers = [sources[source] + size * random.normal(size=(300, 6)) + 5 for source, size in noise]
    centred = [each - each.mean(axis=0) for each in layers]
    hsic = np.array([[np.square(a.T @ b).sum() for a in centred] for b in centred])
    similarity = cka(np.stack(layers, axis=1).astype(np.float32))
    np.testing.assert_allclose(similarity, hsic / np.sqrt(np.outer(hsic.diagonal(), hsic.diagonal())), atol=1e-5)
    assert representatives(similarity, 3) == [1, 3, 7]


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"layers": "final"}, [4]),
        ({"layers": "lower"}, [0, 1]),
        ({"layers": "upper"}, [3, 4]),
        ({"layers": "middle", "layer_count": 1}, [2]),
        ({"layers": (3, 1, 3)}, [1, 3]),
        ({"layer_count": 9}, [0, 1, 2, 3, 4]),
    ],
)
def test_fixed_layers(options, layers):
    assert build(pool(20), **options).layers == layers


def test_each_text_is_encoded_once_and_no_deeper_than_needed():
    encoder, examples, passes = rt.Encoder(*cases.parts("bert")), pool(100), {0: 0, 4: 0}
    for layer in passes:

        def count(_, inputs, layer=layer):
            passes[layer] += len(inputs[0])

        encoder.anatomy.blocks[layer].register_forward_pre_hook(count)
    index = build(examples * 2, encoder=encoder, calibration=30, chunk=16, layer_count=1)
    assert index.layers < [4] and passes == {0: 105, 4: 31}  # with one sentence for the encoder's identity
    index.add(pool(5, seed=2), progress=False)
    assert passes == {0: 110, 4: 31}


ODD = {
    "one example": pool(1),
    "two": pool(2),
    "copies": pool(1) * 5,
    "one input": [iv.Example("a red", word) for word in ("up", "down", "old")],
    "one output": pool(30, 1),
    "one picture": [iv.Example("", word, pool(1, images=True)[0].image) for word in ("up", "down")],
}


@pytest.mark.parametrize("options", [{}, {"method": "paper", "energy": True}, {"spill": False, "chunk": 2}])
@pytest.mark.parametrize("name", ODD)
def test_odd_pools_give_whole_finite_results(name, options, tmp_path):
    index = build(ODD[name], **options)
    index.save(tmp_path)
    for each in (index, rt.CoRA.load(tmp_path, index.encoder)):
        (hits,) = each.search([replace(ODD[name][0], input="a blue")], 50)
        assert sorted(hit.id for hit in hits) == list(range(len(index)))
        assert all(abs(hit.score) < 1.001 for hit in hits)


LONG = iv.Example("a" + " red" * 40, "up")


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "pool is empty"),
        ([iv.Example(" ", "up")], {}, "no input and no image"),
        ([iv.Example("a red")], {}, "no output"),
        ([LONG], {}, "input has 42 tokens, and the encoder reads 24"),
        ([iv.Example("a", LONG.input)], {}, "output has 42 tokens"),
        ([iv.Example("a", "up", "lost.png")], {}, "image cannot be read"),
        ([iv.Example("a", "up", __file__)], {}, "image cannot be read"),
        ([*pool(1), *pool(1, images=True)], {}, "has no image"),
        (pool(2, images=True), {"encoder": cases.encoder()}, "reads no images"),
        (ODD["one picture"], {"variant": "text-only"}, "has no input"),
        (pool(2), {"layers": [5]}, "layers 0 to 4"),
        (pool(2), {"layers": "all"}, "layers is a list"),
        (pool(2), {"rank": 0}, "rank is a whole number from 1"),
        (pool(2), {"ridge": float("nan")}, "ridge is a number"),
        (pool(2), {"ridge": 1}, "picks its own"),
        (pool(2), {"method": "best"}, "Unknown method"),
        (pool(2), {"ranks": 3}, "no option 'ranks'"),
        (pool(2), {"encoder": cases.encoder().model}, "Encoder.model, processor."),
    ],
)
def test_bad_input_is_refused_before_any_encoding(examples, options, message, monkeypatch):
    monkeypatch.setattr(rt.Encoder, "_finite", lambda *_: pytest.fail("It was encoded"))
    with pytest.raises(iv.IntervError, match=message):
        build(examples, **options)


def test_long_text_is_cut_only_on_request():
    with pytest.raises(iv.IntervError, match="truncate"):
        build(pool(20)).search([LONG])
    index = build([*pool(20), LONG], truncate=True)
    (hit,) = index.search([LONG.input + " blue"], 1)[0]
    assert (hit.example, hit.score) == (LONG, pytest.approx(1))


def test_another_models_tokenizer_is_named():
    model, tokenizer = cases.parts("bert")
    tokenizer.add_tokens(["red"])
    with pytest.raises(iv.IntervError, match="encoder's own"):
        build(pool(9), encoder=rt.Encoder(model, tokenizer))


def test_an_encoder_that_overflows_is_named():
    model, tokenizer = cases.parts("bert")
    model.encoder.layer[0].output.dense.bias.data[0] = float("inf")
    with pytest.raises(iv.IntervError, match="not finite"):
        build(pool(5), encoder=rt.Encoder(model, tokenizer))
