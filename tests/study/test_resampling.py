import numpy as np
import pytest
from scipy import stats

from interv.study.resampling import estimate, mean, residuals, spearman, trend


def resamples():
    """Tied values, and weights of which some are 0."""
    random = np.random.default_rng(0)
    z = random.integers(6, size=30).astype(float)
    x, y = z + random.integers(4, size=(2, 30))
    return x, y, z, random.multinomial(30, [1 / 30] * 30, 8)


def left_over(values, control):
    return values - np.polyval(np.polyfit(control, values, 1), control)


def test_weights_equal_repeating_the_episodes():
    x, y, z, counts = resamples()
    weights, at = counts.astype(float), np.array([0.0, 5])
    partial_trend = trend(weights, residuals(weights, x, z), residuals(weights, y, z), at=at)
    for row, repeats in enumerate(counts):
        a, b, c = (np.repeat(each, repeats) for each in (x, y, z))
        partial = stats.pearsonr(*(left_over(stats.rankdata(each), stats.rankdata(c)) for each in (a, b))).statistic
        assert mean(weights, x)[row] == pytest.approx(a.mean())
        assert spearman(weights, x, y)[row] == pytest.approx(stats.spearmanr(a, b).statistic)
        assert spearman(weights, x, y, z)[row] == pytest.approx(partial)
        assert trend(weights, x, y, at=at)[row] == pytest.approx(np.polyval(np.polyfit(a, b, 1), at))
        line = np.polyfit(left_over(a, c), left_over(b, c), 1)
        assert partial_trend[row] == pytest.approx(np.polyval(line, at))


def test_a_control_removes_a_common_cause():
    random = np.random.default_rng(1)
    z = random.normal(size=100)
    x, y = z + 0.5 * random.normal(size=(2, 100))
    plain, partial = estimate(spearman, range(100), x, y), estimate(spearman, range(100), x, y, z)
    assert plain.interval[0] > 0.5
    assert partial.interval[0] < 0 < partial.interval[1] < 0.4


def test_copies_within_a_cluster_add_no_certainty():
    values = np.random.default_rng(2).normal(size=10)
    alone, copied = estimate(mean, range(10), values), estimate(mean, [*range(10)] * 9, [*values] * 9)
    assert copied.interval == pytest.approx(alone.interval)
    assert alone.interval == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=0.08)


def test_intervals_cover_with_few_clusters():
    samples = np.random.default_rng(3).normal(size=(200, 6))
    intervals = [estimate(mean, range(6), each).interval for each in samples]
    assert np.mean([low < 0 < high for low, high in intervals]) > 0.89  # plain percentiles cover about 0.85


def test_what_cannot_be_estimated_is_not():
    few = estimate(mean, range(5), [1, 2, None, 3, 6])
    assert (few.value, few.interval, few.episodes) == (3, None, 4)
    assert estimate(mean, [], []).value is None
    assert estimate(spearman, range(6), [1] * 6, range(6)).value is None
    assert estimate(spearman, range(2), [1, 2], [1, 2]).value is None
    assert estimate(spearman, range(6), range(6), [3, 1, 2, 6, 5, 4], range(6)).value is None
