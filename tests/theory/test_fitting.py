import pytest
import torch

import interv as iv
from interv.theory.fitting import Fitter, Recipe
from tests import zoo

SITES = iv.Site("attn", 0), iv.Site("mlp", 1), iv.Site("attn", 2)


@pytest.fixture(scope="module")
def setting():
    model, tokenizer = zoo.build("llama")
    demos, queries = zoo.task("llama")[:4], zoo.task("llama")[4:]
    traces = iv.trace(model, tokenizer, demos, queries)

    @torch.no_grad()
    def states(edit, sites):
        with iv.intervene(model, edit), iv.record(model, sites) as recorded:
            model(**iv.prepare(model, tokenizer, queries))
        return dict(recorded)

    return Fitter(traces, estimation=12, predictor=12, seed=0, edited_states=states), traces, states


@pytest.mark.parametrize(("fit", "closes"), [("sequential", True), ("separate", False)])
def test_only_a_sequential_fit_lands_on_the_mean_explicit_state(setting, fit, closes):
    fitter, traces, states = setting
    output, mlp = iv.Site("resid", 2), iv.Site("mlp", 2)
    edited = states(fitter.build(Recipe(SITES, "total", fit=fit)), [output, mlp])
    gap = (edited[output] - edited[mlp]) - (traces.explicit[output] - traces.explicit[mlp])
    assert bool(gap[:12].mean(dim=0).norm() < 1e-3) == closes


def test_a_conditional_edit_reads_a_state_that_it_has_not_changed(setting):
    fitter, traces, states = setting
    for site in traces.explicit:
        edit = fitter.build(Recipe((site,), "total", "ridge", scale=2))
        injected = states(edit, [site])[site] - traces.zero_shot[site]
        unscaled = fitter.build(Recipe((site,), "total", "ridge")).values(traces.zero_shot[edit.reads])[site]
        torch.testing.assert_close(injected, 2 * unscaled, atol=2e-3, rtol=1e-3)
