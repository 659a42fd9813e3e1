import pytest
import torch

import interv as iv
from interv.theory.controls import controls
from interv.theory.diagnostics import Subspace
from interv.theory.predictors import Ridge
from tests import zoo
from tests.engine.cases import close

SITE, SCALE = iv.Site("resid", 1), 1.5


@pytest.fixture(scope="module")
def planted():
    """A change of rank 2 about a mean, whose coefficients the state determines."""
    random = torch.Generator().manual_seed(0)
    states, mean, mixing = (torch.randn(*shape, generator=random) for shape in ((60, 2), (200,), (2, 200)))
    change = mean + states @ mixing
    space = Subspace.fit(change[:40])
    predictor = Ridge(states[:40]).fit(space.coefficients(change[:40], 2))
    edit = iv.Conditional({SITE: SCALE * space.mean}, {SITE: SCALE * space.directions}, predictor, reads=SITE)
    found = controls(edit, space, SCALE, change[40:], states[40:], seed=0)
    return SCALE * change[40:], {name: control.vectors[SITE] for name, control in found.items()}


def test_the_oracle_gives_each_query_its_own_change(planted):
    close(planted[1]["oracle"], planted[0])


def test_shuffling_gives_every_query_anothers(planted):
    distances, owners = torch.cdist(planted[1]["shuffled"], planted[0]).min(dim=1)
    assert distances.max() < 0.01
    assert sorted(owners.tolist()) == list(range(20)) and (owners != torch.arange(20)).all()


def test_the_random_subspace_keeps_rank_and_norms_only(planted):
    true, rotated = planted[0], planted[1]["random"]
    close(rotated @ rotated.T / 100, true @ true.T / 100)
    assert torch.cosine_similarity(rotated, true).abs().max() < 0.25


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_the_reported_oracle_equals_one_built_by_hand(protocol):
    model, tokenizer = zoo.build("llama")
    options = {"shots": 4, "queries": 6, "counterfactuals": 2, "protocol": protocol, "progress": False}
    report = iv.diagnose(model, tokenizer, zoo.task("llama", 28), **options)
    family, splits = report.families["local_conditional"], report.splits
    edit, recipe, (site,) = family.intervention, family.recipe, family.recipe.sites
    change = iv.trace(model, tokenizer, splits.demos, splits.test, counterfactuals=2).change(site, recipe.contrast)
    basis, answers = edit.bases[site] / recipe.scale, []
    for query, own in zip(splits.test, recipe.scale * change, strict=True):
        oracle = iv.Static({site: edit.means[site] + (own - edit.means[site]) @ basis.T @ basis}, at=edit.at)
        oracle.follow_up = edit.follow_up
        answers += iv.predict(model, tokenizer, [query], intervention=oracle, fast=False)
    assert report.predictions["oracle"] == answers != report.predictions["random"]
