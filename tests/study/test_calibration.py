from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import interv as iv
from interv.cli import main
from interv.study.calibration import threshold
from interv.study.config import read_config
from interv.study.picks import pick
from tests.study.cases import evidence, observation, study


@pytest.mark.parametrize(
    ("values", "wanted", "expected"),
    [
        (range(10), [0] * 4 + [1] * 6, 3.5),
        ([None, *range(10)], [1] + [0] * 7 + [1] * 3, 6.5),
        (range(10), [1] * 10, None),
        (range(10), [0] * 10, None),
        (range(10), [1] * 5 + [0] * 5, None),
        ([1] * 10, [0, 1] * 5, None),
        ([1, 2, 4, 5], [0, 0, 1, 1], None),  # one order in six does this
        ([None], [1], None),
    ],
)
def test_a_threshold_parts_the_episodes(values, wanted, expected):
    assert threshold(values, wanted) == expected


@pytest.mark.parametrize("rate", [0.1, 0.4, 0.8])
def test_noise_seldom_gets_a_threshold(rate):
    draws = np.random.default_rng(0).random((400, 2, 40))
    assert sum(threshold(values, chance < rate) is not None for values, chance in draws) / 400 < 0.08


def world(seed, alpha):
    """The oracle bounds every edit, and a static one reaches the shared part of that bound."""
    bound, shared, noise = np.random.default_rng(seed).uniform((0.4, 0.4, -1), 1)
    static = bound + shared - 1
    recoveries = static, bound, static, bound, 0
    return observation(seed, recoveries, alpha=alpha, oracle_recovery=bound, sharedness=shared, g_add=noise)


@pytest.fixture(scope="module")
def controlled():
    return study(world(seed, 0.5) for seed in range(200))


def test_a_planted_rule_is_recovered(controlled):
    rule = controlled.calibrate()
    assert rule.thresholds["oracle_recovery"] == pytest.approx(0.65, abs=0.02)
    predicted = rule.predicted(evidence(oracle_recovery=0.9, sharedness=0.6))
    assert list(predicted.values()) == pytest.approx([0.5, 0.9, 0.5, 0.9, 0], abs=0.03)
    cases = {(0.98, 0.98): "local_static", (0.9, 0.5): "local_conditional", (0.5, 0.9): "explicit"}
    for (bound, shared), expected in cases.items():
        each = observation(0, [0] * 5, oracle_recovery=bound, sharedness=shared)
        assert pick(each, rule, 0.65, confirm=False) == expected


def test_test_queries_and_natural_tasks_take_no_part(controlled):
    spoilt = [replace(each, test=observation(0, [0] * 5).test) for each in controlled.observations]
    assert study([*spoilt, observation(0, [9] * 5, task="natural")]).calibrate() == controlled.calibrate()


def test_too_few_episodes_are_refused(controlled):
    with pytest.raises(iv.IntervError, match="this study has 9"):
        study(controlled.observations[:9]).calibrate()


def test_the_command_saves_the_rule_with_its_provenance(controlled, tmp_path):
    replace(controlled, observations=controlled.observations[:12]).save(tmp_path)
    for expected in (0, 2):  # it overwrites nothing
        with pytest.raises(SystemExit, match=f"^{expected}$"):
            main(["calibrate", str(tmp_path), "--out", str(tmp_path / "rule.json")])
    saved = iv.Calibration.load(tmp_path / "rule.json")
    assert saved == iv.Study.load(tmp_path).calibrate()
    assert saved.provenance["episodes"] == [{"model": "model", "task": "task", "count": 12}]


def test_the_shipped_rule_comes_from_its_configuration_and_can_abstain():
    rule = iv.Calibration.load()
    config = read_config(Path(__file__).parents[2] / "benchmarks/studies/calibration.toml")
    assert rule.provenance["configuration"] == config.table
    assert sum(each["count"] for each in rule.provenance["episodes"]) == len(config.cells)
    cases = {"local_static": {}, "local_conditional": {"sharedness": 0.5}, "explicit": {"oracle_recovery": 0.1}}
    for expected, diagnostics in cases.items():
        assert pick(observation(0, [1] * 5, **diagnostics), rule, 0.65, confirm=False) == expected
