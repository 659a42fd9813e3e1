"""Saving, loading and extending an index."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import normalizers

import interv as iv
import retrieval as rt
from retrieval.cora import storage
from tests import planted
from tests.retrieval import cases
from tests.retrieval.cases import build, ids, pool

QUERIES = cases.texts(12, seed=1)


@pytest.fixture
def saved(tmp_path):
    examples = [*pool(60), iv.Example("é\u2028\n", "up", answers=("up", "up"), options=("up", "down"))]
    (index := rt.CoRA.fit(iter(examples), cases.encoder(), energy=True)).save(tmp_path)
    return index


def test_it_comes_back_whole_and_mapped(saved, tmp_path):
    loaded = rt.CoRA.load(tmp_path, cases.encoder())
    assert isinstance(loaded.vectors, np.memmap) and list(loaded.examples) == saved.examples
    assert list(loaded.search(QUERIES)) == list(saved.search(QUERIES))
    assert (loaded.settings, loaded.choice, loaded.retained_energy) == (
        saved.settings,
        saved.choice,
        saved.retained_energy,
    )


def test_images_move_with_the_folder_and_leave_with_their_examples(tmp_path):
    examples = pool(8, images=True)
    examples[0].image.save(tmp_path / "one.png")
    examples[0] = replace(examples[0], image=tmp_path / "one.png")
    build(examples).save(tmp_path / "first")
    (tmp_path / "one.png").unlink()
    loaded = rt.CoRA.load((tmp_path / "first").rename(tmp_path / "moved"), cases.encoder("clip"))
    assert ids(loaded.search(loaded.examples, 1)) == [[row] for row in range(8)]
    assert all(row not in found for row, found in enumerate(ids(loaded.search(loaded.examples, exclude_self=True))))
    build(loaded.examples[:2]).save(tmp_path / "moved")
    assert len(list(tmp_path.glob("moved/index-images/*"))) == 2


def test_a_damaged_image_is_noticed_and_saving_mends_it(tmp_path):
    (example,) = pool(1, images=True)
    example.image.save(source := tmp_path / "one.png")
    index = build([replace(example, image=source)])
    index.save(folder := tmp_path / "index")
    next(folder.glob("index-images/*")).write_bytes(b"cut")
    with pytest.raises(iv.IntervError, match="damaged"):
        rt.CoRA.load(folder, index.encoder)
    index.save(folder)
    example.image.rotate(90).save(source)
    with pytest.raises(iv.IntervError, match="changed since it was encoded"):
        index.save(folder)
    assert rt.CoRA.load(folder, index.encoder).examples[0].image.read_bytes() != source.read_bytes()


def test_additions_and_long_queries_follow_the_index(saved, tmp_path):
    with pytest.raises(iv.IntervError, match="have images"):
        saved.add(pool(1, images=True))
    assert len(rt.CoRA.load(tmp_path, cases.encoder(), truncate=True).demos("a" + " red" * 40, 2)) == 2


def _tuned(model, _):
    model.encoder.layer[1].intermediate.dense.weight.data *= 1.1


def _retokenised(_, tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


def _biased(model, _):
    model.encoder.layer[-1].output.LayerNorm.bias.data += 1


def _adapted(model, _):
    model.encoder.layer[0].adapter = torch.nn.Linear(2, 2)


def _resized(_, processor):
    processor.image_processor.image_mean = (0.1, 0.1, 0.1)


@pytest.mark.parametrize(
    ("family", "change", "part"),
    [
        ("bert", _biased, "weights"),
        ("bert", _adapted, "quantisation or adapters"),
        ("bert", _tuned, "weights"),
        ("bert", _retokenised, "tokenizer"),
        ("clip", _resized, "image processor"),
    ],
)
def test_another_encoder_is_refused(family, change, part, tmp_path):
    build(pool(9, images=family == "clip")).save(tmp_path)
    model, processor = cases.parts(family)
    rt.CoRA.load(tmp_path, rt.Encoder(model.to(torch.bfloat16), processor))
    change(model, processor)
    for other, cause in ((rt.Encoder(model, processor), part), (cases.encoder("gpt2"), "architecture")):
        with pytest.raises(iv.IntervError, match=f"differs in its {cause}"):
            rt.CoRA.load(tmp_path, other)


@pytest.mark.parametrize("name", ["index.json", "vectors.npy", "keys.npy", "projection.npy", "examples.jsonl"])
@pytest.mark.parametrize("harm", ["truncate", "remove", "reverse"])
def test_a_damaged_index_is_refused(saved, tmp_path, name, harm):
    (path,) = tmp_path.rglob(name)
    content = path.read_bytes()
    path.unlink()
    if harm != "remove":
        path.write_bytes(content[:-9] + content[-9:][::-1] * (harm == "reverse"))
    with pytest.raises(iv.IntervError, match=r"damaged|cannot be read"):
        rt.CoRA.load(tmp_path, cases.encoder())


@pytest.mark.parametrize("step", ["_write_examples", "_checksum", "write_atomically"])
def test_a_failed_save_leaves_the_earlier_index(saved, tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
        patch.setattr(storage, step, fail)
        build(pool(9)).save(tmp_path)
    assert list(rt.CoRA.load(tmp_path, cases.encoder()).search(QUERIES)) == list(saved.search(QUERIES))
    build(pool(9)).save(tmp_path)
    assert len(list(tmp_path.glob("index-*"))) == 1


def test_other_files_and_other_writers_lose_nothing(saved, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "index.json").write_text("{}")
    with pytest.raises(iv.IntervError, match="would replace"):
        saved.save(mine)
    rt.CoRA.load(tmp_path, cases.encoder()).save(tmp_path)
    saved.save(tmp_path / "backup")
    with pytest.raises(iv.IntervError, match="has changed since"):
        saved.save(tmp_path)
    assert (mine / "index.json").read_text() == "{}"


def test_added_examples_are_found_and_old_scores_stay(saved, tmp_path):
    loaded, new = rt.CoRA.load(tmp_path, cases.encoder()), [*pool(5, seed=2), saved.examples[3]]
    loaded.add(new, progress=False)
    loaded.save(tmp_path)
    again = rt.CoRA.load(tmp_path, cases.encoder())
    assert (cases.scores(again, QUERIES)[:, :61] == cases.scores(saved, QUERIES)).all()
    assert ids(again.search(new, 1)) == [[61], [62], [63], [64], [65], [3]]
    assert ids(again.search(new[-1:], 2)) == [[3, 66]]


def test_the_graph_agrees_with_exact_search_and_is_saved(tmp_path):
    faiss = pytest.importorskip("faiss")
    index = build(pool(600), approximate=True)
    index.save(tmp_path)
    loaded = rt.CoRA.load(tmp_path, cases.encoder())
    assert "graph.npy" in json.loads((tmp_path / "index.json").read_text())["files"]
    index.approximate = False
    for seed in (2, 3):
        for each in (index, loaded):
            each.add(new := pool(5, seed=seed), progress=False)
        faiss.cvar.hnsw_stats.reset()
        assert list(loaded.search(new)) == list(index.search(new)) and faiss.cvar.hnsw_stats.ndis > 0
        assert list(loaded.search(new, 700, exclude_self=True)) == list(index.search(new, 700, exclude_self=True))


def test_its_demonstrations_go_straight_into_a_diagnosis():
    task = planted.task()
    demos = build(task, truncate=True).demos(task[:8], 6, exclude_self=True)
    report = iv.diagnose(*planted.build(), task, demos=demos, queries=6, counterfactuals=1, progress=False)
    assert report.splits.demos == demos and len(set(demos) - set(task[:8])) == 6


def test_the_plot_marks_the_chosen_layers(saved):
    ax = saved.plot().axes[0]
    assert ax.images[0].get_array().tolist() == saved.choice.similarity
    assert ax.collections[0].get_offsets().tolist() == [[layer, layer] for layer in saved.layers]


def test_format_version_1_opens(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/index-v1", tmp_path / "index")
    index = rt.CoRA.load(stored, rt.Encoder(*cases.parts("clip")))
    assert [(each.input, each.output) for each in index.examples] == [("a red", "up"), ("a blue", "down"), ("é", "up")]
    assert (index.layers, index.settings.method, index.examples[0].image.size) == ([0, 2], "paper", (8, 8))
    found = index.search(index.examples, 1)
    assert ids(found) == [[0], [1], [2]] and [hits[0].score for hits in found] == pytest.approx([1] * 3)
    (others,) = index.search(index.examples[:1], exclude_self=True)
    assert {hit.id: hit.score for hit in others} == pytest.approx({1: -0.421, 2: -0.569}, abs=1e-3)
