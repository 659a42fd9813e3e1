import numpy as np
import pytest

from interv.theory.statistics import accuracy, part_recovery, recovery, recovery_interval


def marks(right, n):
    return np.arange(n) < right


def test_independent_queries_get_wilsons_interval():
    result = accuracy(marks(80, 100), range(100))
    assert (result.value, result.n) == (0.8, 100)
    assert result.interval == pytest.approx((0.7112, 0.8666), abs=1e-4)


@pytest.mark.parametrize("right", [0, 12, 20])
def test_copies_of_a_query_do_not_narrow_the_interval(right):
    once = accuracy(marks(right, 20), range(20))
    copied = accuracy(np.repeat(marks(right, 20), 5), np.repeat(np.arange(20), 5))
    assert copied.interval == pytest.approx(once.interval)
    assert copied.n == 100


@pytest.mark.parametrize(
    ("edited", "zero_shot", "explicit", "expected"),
    [(50, 10, 90, 0.5), (90, 10, 50, 2), (0, 10, 50, -0.25), (35, 30, 35, 1), (90, 30, 34, None), (50, 40, 20, None)],
)
def test_recovery_is_not_clipped_and_needs_five_points(edited, zero_shot, explicit, expected):
    assert recovery(*(marks(right, 100) for right in (edited, zero_shot, explicit))) == expected


def test_one_lucky_answer_in_a_half_without_a_gain_confirms_nothing():
    zero_shot, explicit = marks(0, 40), marks(8, 40)
    assert part_recovery(marks(1, 20), zero_shot, explicit, start=20) == 0.25
    assert part_recovery(explicit, zero_shot, explicit, start=0) == 1
    assert part_recovery(marks(9, 20), zero_shot, marks(1, 40), start=0) is None


@pytest.mark.parametrize("edited", [0, 20])
def test_unanimous_queries_still_leave_doubt(edited):
    low, high = recovery_interval(marks(edited, 20), marks(0, 20), marks(20, 20), range(20), seed=0)
    assert low <= edited / 20 <= high
    assert 0.1 < high - low < 0.3


def test_an_uncertain_gain_bounds_nothing():
    assert recovery_interval(marks(9, 20), marks(8, 20), ~marks(10, 20), range(20), seed=0) is None


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize("truth", [0.3, 0.97])
def test_recovery_intervals_cover_the_truth(truth, copies):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        explicit = rng.random(40) < 0.8
        zero_shot = explicit & (rng.random(40) < 0.1)
        edited = zero_shot | (explicit & (rng.random(40) < truth))
        *parts, clusters = (np.repeat(each, copies) for each in (edited, zero_shot, explicit, np.arange(40)))
        low, high = recovery_interval(*parts, clusters, seed=0)
        covered.append(low <= truth <= high)
        assert high - low < 0.6
    assert np.mean(covered) > 0.92
