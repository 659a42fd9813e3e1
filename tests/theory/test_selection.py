import pytest

from interv.theory.selection import select

COSTS = {"cheap": 1, "middling": 5, "dear": 9}


@pytest.mark.parametrize(
    ("recoveries", "target", "expected"),
    [
        ((0.65, 0.9, 1.2), 0.65, ("cheap", "reached_target")),
        ((0.64, 0.9, 1.2), 0.65, ("middling", "reached_target")),
        ((0.7, 0.9, 0.8), 0.95, ("explicit", "missed_target")),
        ((0.7, 0.9, 0.8), "best", ("middling", "most_accurate")),
        ((0, -0.1, 0), "best", ("explicit", "missed_target")),
        ((None, None, None), "best", ("explicit", "no_gain")),
    ],
)
def test_selection(recoveries, target, expected):
    assert select(dict(zip(COSTS, recoveries, strict=True)), COSTS, target) == expected
