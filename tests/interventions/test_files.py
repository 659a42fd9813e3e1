"""A file gives back the whole edit, or is refused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import interv as iv
from interv.container import Container
from interv.interventions import base
from tests import zoo
from tests.hooks import reference as ref

SITE, HEAD, VECTOR = iv.Site("resid", 1), iv.Site("heads", 2, head=3), 3 * ref.noise()
FORMAT = iv.PromptFormat(
    template="{input} → {output};", image_size=16, tiling=True, multiline=True, max_new_tokens=5, options=("a", "b")
)
ELSEWHERE = """
import sys, safetensors.torch, interv as iv
from tests import zoo
from tests.hooks import reference as ref

model, _ = zoo.build("llama")
with iv.intervene(model, *map(iv.load, sys.argv[2:])):
    safetensors.torch.save_file({"logits": ref.output(model, ref.text(6, 4))}, sys.argv[1])
"""


def static(at=(-1, 1)):
    return iv.Static({HEAD: ref.noise(2, 6).half(), SITE: torch.nn.Parameter(VECTOR)}, at=at, operation="add_renorm")


def conditional(at="prompt"):
    predictor = [(ref.noise(5, 12), ref.noise(5)), (ref.noise(2, 5), ref.noise(2))]
    means, bases = {HEAD: ref.noise(6), SITE: VECTOR}, {HEAD: ref.noise(0, 6), SITE: ref.noise(zoo.WIDTH, 2).T}
    return iv.Conditional(means, bases, predictor, reads=iv.Site("k", 0), at=at, operation="replace")


@pytest.fixture(scope="module")
def model():
    return zoo.build("llama")[0]


@pytest.fixture
def path(tmp_path, model):
    iv.Static({SITE: VECTOR}).save(tmp_path / "edit.safetensors", model=model)
    return tmp_path / "edit.safetensors"


@pytest.mark.parametrize("make", [static, conditional])
@pytest.mark.parametrize("at", ["answer", 0, (2,), (-1, 1), ref.noise(2, 6) > 0], ids=lambda at: str(at)[:7])
def test_every_option_survives(tmp_path, model, make, at):
    edit = make(at)
    edit.format = FORMAT
    edit.save(tmp_path / "first", model=model)
    iv.load(tmp_path / "first").save(tmp_path / "second")
    loaded = iv.load(str(tmp_path / "second"))
    assert (repr(loaded), loaded.sites, loaded.format, loaded.identity.width) == (repr(edit), edit.sites, FORMAT, 40)
    assert torch.equal(loaded.at, at) if isinstance(at, torch.Tensor) else loaded.at == at
    torch.testing.assert_close(loaded.state_dict(), edit.state_dict(), atol=0, rtol=0)


def test_a_new_process_gives_the_same_logits(tmp_path, model):
    edits, batch = {tmp_path / "conditional": conditional(), tmp_path / "static": static()}, ref.text(6, 4)
    for path, edit in edits.items():
        edit.format = FORMAT
        edit.save(path, model=model)
    with iv.intervene(model, *edits.values()):
        wanted = ref.output(model, batch)
    command = [sys.executable, "-c", ELSEWHERE, tmp_path / "logits", *edits]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=300)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "logits")["logits"], wanted)
    assert ref.differs(wanted, ref.output(model, batch))


def test_a_truncated_file_is_refused(path):
    content = path.read_bytes()
    for length in (0, 4, 8, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(iv.IntervError, match="corrupt"):
            iv.load(path)


def test_a_changed_byte_is_noticed(path):
    content = path.read_bytes()
    changed = [content.replace(b"resid.1", b"resid.2"), content.replace(b'"F32"', b'"I32"')]
    changed += [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in range(0, len(content), 37)]
    for damaged in changed:
        path.write_bytes(damaged)
        with pytest.raises(iv.IntervError):
            iv.load(path)


def test_other_files_are_refused(tmp_path):
    torch.save({"value_0": VECTOR}, tmp_path / "pickle")
    safetensors.torch.save_file({"value_0": VECTOR}, tmp_path / "weights")
    messages = {"pickle": "not a safetensors", "weights": "not an interv", "missing": "not a file", ".": "not a file"}
    for name, message in messages.items():
        with pytest.raises(iv.IntervError, match=message):
            iv.load(tmp_path / name)


def test_a_future_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(base, "FILE", Container("intervention", base.FILE.version + 1))
        static().save(path)
    with pytest.raises(iv.IntervError, match=r"format version.*Upgrade"):
        iv.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kind": "novel"}, "Upgrade"), ({"sites": ["resid.1", "mlp.0"]}, "corrupt"), ({"at": "mask"}, "corrupt")],
)
def test_fields_that_make_no_edit_are_refused(path, change, message):
    tensors, fields = base.FILE.read(path)
    base.FILE.write(path, tensors, fields | change)
    with pytest.raises(iv.IntervError, match=message):
        iv.load(path)


def tuned(path):
    model, _ = zoo.build("llama")
    for block in ref.blocks(model):
        block.get_submodule(path).weight.data += 0.01
    return model


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda: zoo.build("llama", seed=1)[0], "weights"),
        (lambda: tuned("self_attn.v_proj"), "weights"),
        (lambda: tuned("mlp.up_proj"), "weights"),
        (lambda: zoo.build("mistral")[0], "architecture"),
        (lambda: zoo.build("llama", num_hidden_layers=2)[0], "architecture"),
    ],
)
def test_another_model_is_refused_unless_asked_for(path, make, difference):
    other, row = make(), ref.text(5)
    with ref.untouched(other), pytest.raises(iv.IntervError, match=f"another model.*its {difference}"):
        iv.intervene(other, iv.load(path)).__enter__()
    with iv.intervene(other, iv.load(path, any_model=True)):
        found = ref.output(other, row)[0]
    ref.close(found, ref.run(other, row, 1, [-1], lambda state: state + VECTOR)[0])


def test_the_wrong_width_is_refused_on_any_model(path):
    other, _ = zoo.build("llama", hidden_size=32)
    with ref.untouched(other), pytest.raises(iv.IntervError, match="width 32"):
        iv.intervene(other, iv.load(path, any_model=True)).__enter__()


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_precision_and_added_tokens_make_no_other_model(tmp_path, family):
    model, row = zoo.build(family)[0], ref.text(5)
    iv.Static({SITE: VECTOR}).save(tmp_path / "edit", model=model)
    model.resize_token_embeddings(400, mean_resizing=False)
    plain = ref.output(model.bfloat16(), row)
    with iv.intervene(model, iv.load(tmp_path / "edit")):
        assert ref.differs(ref.output(model, row), plain)


def test_an_interrupted_save_keeps_the_earlier_file(path, monkeypatch):
    def interrupt(_descriptor):
        raise KeyboardInterrupt

    content = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        static().save(path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_a_loaded_edit_outlives_its_file(path):
    loaded = iv.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(loaded.vectors[SITE], VECTOR)


@pytest.mark.parametrize("attributes", [{}, {"kind": "static"}])
def test_a_subclass_cannot_be_saved(path, attributes):
    with pytest.raises(iv.IntervError, match="not code"):
        type("Custom", (iv.Static,), attributes)({SITE: VECTOR}).save(path)


def test_a_diverged_edit_does_not_replace_a_good_file(path):
    edit = iv.Static({SITE: torch.nn.Parameter(VECTOR.clone())})
    edit.vectors[SITE].data[0] = torch.nan
    with pytest.raises(iv.IntervError, match="no longer finite"):
        edit.save(path)
    assert torch.equal(iv.load(path).vectors[SITE], VECTOR)
