from dataclasses import replace

import pytest
import torch

import interv as iv
from tests import planted, zoo

NEW = planted.task(400)[300:308]


@pytest.fixture(scope="module")
def report():
    return iv.diagnose(*planted.build(), planted.task(), shots=4, queries=12, counterfactuals=1, progress=False)


@pytest.fixture
def library(report, tmp_path):
    library, edit = iv.Library(tmp_path / "library"), report.intervention
    library.add("colours", report)
    for name, scale, model in (("opposite", -1, planted.build()), ("stranger", 1, zoo.build("llama", seed=1))):
        scaled = iv.Static({site: scale * vector for site, vector in edit.vectors.items()}, at=edit.at)
        scaled.format = edit.format
        scaled.save(tmp_path / "edit.safetensors", model=model[0])
        library.add(name, tmp_path / "edit.safetensors")
    return library


def test_it_keeps_a_diagnosis_with_its_profile(library, report, tmp_path):
    report.save(tmp_path / "report")
    assert library.add("again", tmp_path / "report").profile == library["colours"].profile
    assert list(iv.Library(library.folder)) == ["again", "colours", "opposite", "stranger"]
    assert library["colours"].profile["evidence"] == pytest.approx(vars(report.evidence))
    assert "recovery 1.00 (n = 12)" in str(library)


def test_only_an_edit_that_works_is_offered(library):
    (offer,) = library.search(*planted.build(), NEW)
    assert (offer.name, offer.correct, offer.zero_shot, offer.n) == ("colours", 8, 0, 8)
    unrelated = [replace(each, output=word) for each, word in zip(NEW, zoo.WORDS[4:], strict=False)]
    guessed = [replace(each, output=("red", "green")[number // 2 % 2 or number % 2]) for number, each in enumerate(NEW)]
    assert library.search(*planted.build(), unrelated) == library.search(*planted.build(), guessed) == []


def test_guessing_among_options_is_not_offered():
    random, loaded = torch.Generator().manual_seed(0), zoo.build("llama")
    edits = {str(n): iv.Static({iv.Site("resid", 0): 9 * torch.randn(zoo.WIDTH, generator=random)}) for n in range(40)}
    words = zip(NEW, zoo.WORDS, zoo.WORDS[8:], strict=False)
    examples = [replace(each, output=right, options=(right, wrong)) for each, right, wrong in words]
    assert iv.Library.check(*loaded, examples, edits) == []


def test_composing_is_a_weighted_sum(library):
    composed, whole = library.compose({"colours": 0.25, "opposite": -0.75}), library["colours"].intervention
    torch.testing.assert_close(list(composed.vectors.values()), list(whole.vectors.values()))
    edits = {"whole": composed, "nothing": library.compose({"colours": 1, "opposite": 1})}
    assert [offer.name for offer in library.check(*planted.build(), NEW, edits)] == ["whole"]


def test_mistakes_are_named(library, report):
    library.add("conditional", report.families["local_conditional"].intervention)
    for mistake, message in (
        (lambda: library.add("colours", report), "already has"),
        (lambda: library.add("../out", report), "cannot name"),
        (lambda: library.add("bare", iv.Static({iv.Site("resid", 0): torch.ones(3)})), "does not know its model"),
        (lambda: library.add("empty", library.folder), "no edit to add"),
        (lambda: library.compose({"colours": 1, "stranger": 1}), "differ in their model"),
        (lambda: library.compose({"colours": 1, "conditional": 1}), "Only static"),
        (lambda: library.search(*zoo.build("gpt2"), NEW), "fitted on this model"),
        (lambda: library.search(*planted.build(), [NEW[0]] * 8), "3 distinct"),
    ):
        with pytest.raises(iv.IntervError, match=message):
            mistake()
    assert len(list(library.folder.iterdir())) == 4
