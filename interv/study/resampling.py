"""Means, rank correlations and trends over episodes, with 95% intervals from a cluster bootstrap.

A resample is a row of weights, which say how often each episode was drawn. Every statistic takes many rows at once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import stats

from interv.theory.statistics import RESAMPLES, Interval

Weights = Float[np.ndarray, "resample episode"]
Values = Float[np.ndarray, " episode"]

LEAST_CLUSTERS = 5  # with fewer, even the range of the data covers the truth less than 90% of the time
_WEIGHTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Estimate:
    value: float | None
    interval: Interval | None
    episodes: int


def mean(weights: Weights, values: Values) -> Float[np.ndarray, " resample"]:
    return (weights * values).sum(axis=1) / weights.sum(axis=1)


def _ranks(weights: Weights, values: Values) -> Weights:
    """Within each resample, with ties at their mean rank."""
    order, (_, place, counts) = values.argsort(), np.unique(values, return_inverse=True, return_counts=True)
    tied = np.add.reduceat(weights[:, order], counts.cumsum() - counts, axis=1)
    return (tied.cumsum(axis=1) - tied / 2)[:, place]


def residuals(weights: Weights, values: np.ndarray, *control: np.ndarray) -> Weights:
    """About the mean or, with a control, about the least-squares line on it."""
    left = values - mean(weights, values)[:, None]
    for each in control:
        each = residuals(weights, each)
        spread = mean(weights, each**2)
        slope = np.divide(mean(weights, each * left), spread, out=np.zeros(len(spread)), where=spread > 1e-18)
        left = left - slope[:, None] * each
    return left


def spearman(weights: Weights, x: Values, y: Values, *control: Values) -> Float[np.ndarray, " resample"]:
    """With a control, the partial correlation of the ranks. NaN where either side does not vary."""
    held = [_ranks(weights, each) for each in control]
    ours, theirs = (residuals(weights, _ranks(weights, each), *held) for each in (x, y))
    spreads = np.stack([mean(weights, ours**2), mean(weights, theirs**2)])
    return mean(weights, ours * theirs) / np.sqrt(np.where(spreads > 1e-12, spreads, np.nan).prod(axis=0))


def trend(weights: Weights, x: Values, y: Values, *, at: np.ndarray) -> Float[np.ndarray, "resample point"]:
    """The least-squares line's height at each of `at`."""
    across = residuals(weights, x)
    spread = mean(weights, across**2)
    slope = mean(weights, across * y) / np.where(spread > 1e-18, spread, np.nan)
    return mean(weights, y)[:, None] + slope[:, None] * (at - mean(weights, x)[:, None])


def bounds(statistic: Callable[[Weights], np.ndarray], clusters: Sequence[Hashable]) -> np.ndarray | None:
    """The lower and upper ends. None with too few clusters, or too many resamples in which it is undefined."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(clusters))}
    if (count := len(numbers)) < LEAST_CLUSTERS:
        return None
    random, owners = np.random.default_rng(0), [numbers[key] for key in clusters]
    parts = np.array_split(range(RESAMPLES), 1 + RESAMPLES * len(clusters) // _WEIGHTS_AT_ONCE)
    samples = np.concatenate(
        [
            statistic(random.multinomial(count, [1 / count] * count, len(part))[:, owners].astype(float))
            for part in parts
        ]
    )
    if np.isnan(samples).mean() > 0.05:
        return None
    # Plain percentiles are too narrow with few clusters. These match Student's interval (Hesterberg, 2015).
    tail = stats.norm.cdf(np.sqrt(count / (count - 1)) * stats.t.ppf(0.025, count - 1))
    return np.nanquantile(samples, [tail, 1 - tail], axis=0)


def complete(columns: Sequence[Sequence[float | None]]) -> tuple[np.ndarray, np.ndarray]:
    """The episodes that have a value in every column: their indices, and the columns."""
    values = np.array(columns, dtype=float)
    kept = np.flatnonzero(np.isfinite(values).all(axis=0))
    return kept, values[:, kept]


def estimate(
    statistic: Callable[..., np.ndarray], clusters: Sequence[Hashable], *columns: Sequence[float | None]
) -> Estimate:
    """Over the episodes that have a value in every column."""
    kept, values = complete(columns)
    # Two points always lie on a line, and a control takes one more.
    enough = len(kept) > (len(columns) if len(columns) > 1 else 0)
    if not enough or np.isnan(value := float(statistic(np.ones((1, len(kept))), *values)[0])):
        return Estimate(None, None, len(kept))
    ends = bounds(lambda weights: statistic(weights, *values), [clusters[index] for index in kept])
    return Estimate(value, None if ends is None else (float(ends[0]), float(ends[1])), len(kept))
