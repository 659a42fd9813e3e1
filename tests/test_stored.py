"""Files from released format versions. Interventions and indexes are tested beside their own packages."""

from pathlib import Path

import pytest
import torch

import interv as iv
import retrieval as rt
from tests.study.cases import evidence

STORED = Path(__file__).parent / "stored"


def test_a_trace():
    traces, resid = iv.Traces.load(STORED / "trace-v1.safetensors"), iv.Site("resid", 1)
    assert [traces.change(resid, name).tolist() for name in ("total", "mapping")] == [[[2.5] * 3] * 2, [[1] * 3] * 2]
    assert traces.explicit[iv.Site("attn_logits", 0)].tolist() == [[[-3, -3]]] * 2
    assert (traces.keys["zero_shot"][1].tolist(), traces.own_keys[1].tolist()) == (["start", "query"], [False, True])
    assert [(each.input, each.image.getpixel((0, 0))) for each in traces.queries][1] == ("a blue", (0, 0, 255))
    assert (traces.counterfactual_demos, traces.length_mismatch) == ([[iv.Example("é", "up", answers="high")]], [1])
    assert (traces.splits, traces.settings) == ({"estimation": 1, "predictor": 1}, {"seed": 4, "protocol": "paper"})


def test_a_study():
    study = iv.Study.load(STORED / "study-v1.json")
    (each,) = study.observations
    assert (each.gain, each.recovery("local_conditional"), each.evidence.kappa) == (0.5, 0.8, None)
    assert (each.strongest(), each.followed, study.target) == ("local_conditional", ["routing"], 0.65)
    assert study.tables["The selector"].rows["The rule, confirmed"]["Right"].value == 1


def test_a_calibration():
    rule = iv.Calibration.load(STORED / "calibration-v1.json")
    assert list(rule.predicted(evidence(oracle_recovery=0.75)).values()) == [0.75] * 4 + [0.25]
    assert rule.candidates(evidence(predictor_r2=0.4)) == ["local_static", "multi_static"]


def test_a_comparison():
    result = rt.Comparison.load(STORED / "comparison-v1.json")
    assert (result.trial("cora", 2).answers, result.trial("cora").demos) == (["up", "é"], [[3, 1], [2]])
    assert "50.0%" in str(result)


def test_the_published_methods_edits():
    affine, shift, routing, turn = (
        iv.load(STORED / f"{kind}-v1.safetensors") for kind in ("affine", "head_shift", "gated_routing", "turn")
    )
    state = torch.tensor([3.0, 0])
    assert affine.combine(state, affine.values(None)[iv.Site("mlp", 1)]).tolist() == [7, -1]
    assert turn.combine(state, turn.vectors[iv.Site("mlp", 0)]).tolist() == pytest.approx([4.5**0.5] * 2)
    assert shift.values(None)[iv.Site("heads", 0)].tolist() == [1, 2]
    assert shift.gates(iv.Site("heads", 0), state[None], torch.tensor([2.5])).tolist() == [0.5]
    ((site, coefficients),) = routing.values(torch.tensor([[20.0]])).items()
    keys = routing.project_keys(site, torch.ones(1, 1, 2))
    assert routing.bias(site, coefficients, state[None, None], keys, torch.tensor([[True]])).item() == 3


def test_a_library():
    entry = iv.Library(STORED / "library-v1")["old"]
    assert entry.profile["kind"] == "static"
    torch.testing.assert_close(entry.intervention.state_dict(), iv.load(STORED / "static-v1.safetensors").state_dict())
