import json

import pytest

import interv as iv
from interv.theory.search import FAMILIES
from interv.theory.selection import Standing, select
from tests.study.cases import evidence, rule, standings

STATIC, CONDITIONAL, MULTI, MULTI_CONDITIONAL, ROUTING = FAMILIES
ALL = standings([1] * 5)


def pick(families=ALL, calibration=None, *, target=0.65, confirm=True, **diagnostics):
    return select(evidence(**diagnostics), families, calibration or rule(), target=target, confirm=confirm)


@pytest.mark.parametrize(
    ("low", "candidates"),
    [
        ("reconstruction", []),
        ("oracle_recovery", []),
        ("sharedness", [CONDITIONAL, MULTI_CONDITIONAL, ROUTING]),
        ("predictor_r2", [STATIC, MULTI]),
        ("kappa", [STATIC, CONDITIONAL, ROUTING]),
        ("g_add", [STATIC, CONDITIONAL, MULTI, MULTI_CONDITIONAL]),
    ],
)
def test_each_diagnostic_admits_its_own_families(low, candidates):
    assert pick(**{low: 0.49}).candidates == candidates
    assert pick(**{low: 0.5}).candidates == pick(**{low: None}).candidates == list(FAMILIES)


@pytest.mark.parametrize(
    ("predicted", "diagnostics", "expected"),
    [
        ({}, {}, STATIC),
        ({STATIC: 0.64}, {}, MULTI),
        ({STATIC: 0.64}, {"kappa": 0}, CONDITIONAL),
        (dict.fromkeys(FAMILIES[:3], 0), {}, MULTI_CONDITIONAL),  # routing stores less, and is slower
        (dict.fromkeys(FAMILIES[:4], 0), {}, ROUTING),
        ({}, {"oracle_recovery": 0.6}, "explicit"),
        ({}, {"reconstruction": 0}, "explicit"),
    ],
)
def test_the_rule_takes_the_cheapest_candidate_predicted_to_suffice(predicted, diagnostics, expected):
    for families in (ALL, standings([0] * 5)):
        found = pick(families, rule(**predicted), confirm=False, **diagnostics)
        assert (found.rule, found.family, found.reason) == (expected, expected, "rule")


def test_equal_costs_go_to_the_simpler_family_in_any_order():
    tied = dict.fromkeys(reversed(FAMILIES), Standing(1, 1, 1, 1))
    assert pick(tied).family == pick(tied, confirm=False).family == STATIC


def test_a_prediction_does_not_leave_the_calibrated_range():
    predicted = [pick(oracle_recovery=value).predicted[STATIC] for value in (-3, 0.7, 9, None)]
    assert predicted == pytest.approx([0, 0.7, 1, 0.5])


@pytest.mark.parametrize(
    ("searched", "confirmed", "diagnostics", "expected"),
    [
        ([0, 1, 1, 1, 1], [0.65, 1, 1, 1, 1], {}, STATIC),
        ([1] * 5, [0.64, 1, 1, 1, 1], {}, MULTI),
        ([1] * 5, [0, 0, 0, 0, 1], {}, ROUTING),
        ([1] * 5, [0.6] * 5, {}, "explicit"),
        ([1] * 5, [1] * 5, {"sharedness": 0}, STATIC),
        ([0.6, 0.6, 0.6, 1, 1], [1] * 5, {"sharedness": 0}, CONDITIONAL),
        ([0.6, 1, 0.6, 1, 1], [1] * 5, {"reconstruction": 0}, CONDITIONAL),
    ],
)
def test_confirmation_moves_up_and_overrules_only_on_both_halves(searched, confirmed, diagnostics, expected):
    found = pick(standings(confirmed, searched), **diagnostics)
    assert (found.family, found.reason) == (expected, "missed_target" if expected == "explicit" else "reached_target")
    assert found.rule == pick(confirm=False, **diagnostics).family


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        (standings([0.1, 0.3, 0.2, 0, 0]), (CONDITIONAL, "most_accurate")),
        (standings([0, -0.1, 0, 0, 0]), ("explicit", "missed_target")),
        (dict.fromkeys(FAMILIES, Standing(1, None, None, None)), ("explicit", "no_gain")),
    ],
)
def test_the_most_accurate(families, expected):
    found = pick(families, target="best")
    assert (found.family, found.reason) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade interv"),
        ({"content": "interv.study"}, "not an interv calibration"),
        ({"thresholds": {}}, "damaged"),
        ({"means": dict.fromkeys(FAMILIES, "high")}, "damaged"),
        ({"means": dict.fromkeys(FAMILIES, float("nan"))}, "damaged"),
    ],
)
def test_a_calibration_is_saved_whole_and_a_bad_one_refused(change, message, tmp_path):
    rule().save(path := tmp_path / "rule.json")
    assert iv.Calibration.load(path) == rule()
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(iv.IntervError, match=message):
        iv.Calibration.load(path)
