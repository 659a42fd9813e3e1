"""Demonstrations that keep their inputs, order and format, and teach a wrong mapping."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from interv.errors import IntervError
from interv.tasks.example import Example

_ATTEMPTS = 2000  # random permutations tried in search of one that keeps the total length


def counterfactuals(
    demos: Sequence[Example], count: int, *, length: Callable[[str], int], seed: int = 0
) -> list[list[Example]]:
    """`count` copies of `demos`, each with the set of outputs deranged as one mapping.

    Outputs trade places within equal token `length` where they can, and otherwise keep the total length if they can.
    """
    uses = Counter(demo.output for demo in demos)
    if count and len(uses) < 2:
        raise IntervError(
            "Counterfactuals swap the demonstrations' outputs, so they need at least two distinct outputs. "
            "Add a demonstration with another output or, for a trace, pass counterfactuals=0."
        )
    outputs = sorted(uses)
    lengths, weights = np.array([length(output) for output in outputs]), np.array([uses[o] for o in outputs])
    rng = np.random.default_rng(seed)
    sets = []
    for _ in range(count):
        swapped = dict(zip(outputs, (outputs[i] for i in _derangement(lengths, weights, rng)), strict=True))
        sets.append([replace(demo, output=swapped[demo.output], answers=()) for demo in demos])
    return sets


def _derangement(lengths: np.ndarray, uses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = len(lengths)
    # The noise sums to under one token, so it only picks among the closest matches.
    cost = uses[:, None] * np.abs(lengths[:, None] - lengths) + rng.random((size, size)) / size
    np.fill_diagonal(cost, np.inf)
    closest = linear_sum_assignment(cost)[1]
    if uses @ (lengths[closest] - lengths) == 0:
        return closest
    tried = rng.permuted(np.tile(np.arange(size), (_ATTEMPTS, 1)), axis=1)
    tried = np.vstack([closest, tried[(tried != np.arange(size)).all(axis=1)]])
    change = lengths[tried] - lengths
    return tried[np.lexsort((np.abs(change) @ uses, np.abs(change @ uses)))[0]]
