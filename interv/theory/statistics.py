"""Accuracy and recovery, with 95% intervals. Queries that share an image or an input count as one cluster."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

LEAST_GAIN = 0.05
RESAMPLES = 10_000
_PRIOR = 0.25  # clusters for each way to disagree: half a cluster on either side of a difference, as in Jeffreys' prior

Interval = tuple[float, float]


@dataclass(frozen=True)
class Accuracy:
    value: float
    interval: Interval
    n: int

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.interval[0]:.0%} to {self.interval[1]:.0%})"


def _by_cluster(values: ArrayLike, clusters: Sequence[Hashable]) -> np.ndarray:
    numbers = {key: number for number, key in enumerate(dict.fromkeys(clusters))}
    return np.bincount([numbers[key] for key in clusters], weights=np.asarray(values, dtype=float))


def accuracy(correct: ArrayLike, clusters: Sequence[Hashable]) -> Accuracy:
    """Wilson's interval, on a sample size reduced by the clusters' design effect."""
    right, sizes, n = _by_cluster(correct, clusters), _by_cluster(np.ones(len(clusters)), clusters), len(clusters)
    value = right.sum() / n
    # With all answers alike the correlation within clusters is unknown, so assume that it is complete.
    effect = ((right - value * sizes) ** 2).sum() / (n * value * (1 - value)) if 0 < value < 1 else sizes @ sizes / n
    effective = max(1, round(n / max(1, effect)))
    low, high = stats.binomtest(round(value * effective), effective).proportion_ci(method="wilson")
    return Accuracy(float(value), (float(min(low, value)), float(max(high, value))), n)


def mean_interval(values: ArrayLike, clusters: Sequence[Hashable], extremes: Interval) -> Interval:
    """A Bayesian bootstrap over clusters. Half a cluster at each extreme makes it Jeffreys' interval on 0s and 1s."""
    observed = np.column_stack([_by_cluster(each, clusters) for each in (values, np.ones(len(clusters)))])
    patterns, counts = np.unique(observed, axis=0, return_counts=True)
    prior = np.column_stack([extremes, [1, 1]]) * len(clusters) / len(observed)
    shapes, random = [*counts, 0.5, 0.5], np.random.default_rng(0)
    parts = [random.gamma(shapes, size=(RESAMPLES // 100, len(shapes))) @ [*patterns, *prior] for _ in range(100)]
    low, high = np.quantile(np.divide(*np.vstack(parts).T), [0.025, 0.975])
    value = np.divide(*observed.sum(axis=0))
    return float(min(low, value)), float(max(high, value))


def recovery(edited: ArrayLike, zero_shot: ArrayLike, explicit: ArrayLike) -> float | None:
    """The edit's share of the demonstrations' gain, not clipped. None if they gain under 5 points."""
    ours, base, theirs = (np.asarray(each, dtype=float) for each in (edited, zero_shot, explicit))
    gain = theirs.sum() - base.sum()
    return float((ours.sum() - base.sum()) / gain) if gain / len(base) >= LEAST_GAIN else None


def part_recovery(edited: ArrayLike, zero_shot: ArrayLike, explicit: ArrayLike, *, start: int) -> float | None:
    """Of an edit that was marked on some of the queries, from `start`, against the gain on all of them.

    A part's own gain can be near 0 by chance, and one lucky answer would then recover all of it.
    """
    ours, base, theirs = (np.asarray(each, dtype=float) for each in (edited, zero_shot, explicit))
    if recovery(theirs, base, theirs) is None:
        return None
    return float((ours - base[start : start + len(ours)]).sum() * len(base) / ((theirs - base).sum() * len(ours)))


def recovery_interval(
    edited: ArrayLike, zero_shot: ArrayLike, explicit: ArrayLike, clusters: Sequence[Hashable], *, seed: int
) -> Interval | None:
    """A paired Bayesian bootstrap over clusters. None where the gain is too uncertain to bound the ratio."""
    if (value := recovery(edited, zero_shot, explicit)) is None:
        return None
    observed = np.column_stack([_by_cluster(each, clusters) for each in (edited, zero_shot, explicit)])
    patterns, counts = np.unique(observed, axis=0, return_counts=True)
    # Without a prior, an edit that agrees with the demonstrations on 20 queries would get an interval of no width.
    disagreements = np.array([each for each in product((0, 1), repeat=3) if len(set(each)) > 1])
    shapes = [*counts, *[_PRIOR] * len(disagreements)]
    weights = np.random.default_rng(seed).gamma(shapes, size=(RESAMPLES, len(shapes)))
    ours, base, theirs = (weights @ np.vstack([patterns, disagreements * len(clusters) / len(observed)])).T
    regained, gain = ours - base, theirs - base
    # A resample without a gain has no ratio. It counts against both ends rather than being dropped.
    low, high = (
        np.quantile(np.divide(regained, gain, out=np.full(RESAMPLES, worst), where=gain > 0), level, method="nearest")
        for worst, level in ((-np.inf, 0.025), (np.inf, 0.975))
    )
    return (float(min(low, value)), float(max(high, value))) if np.isfinite([low, high]).all() else None
