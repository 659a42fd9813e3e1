"""The sums that a basis is fitted from (equation 21), gathered in float64 a chunk at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from interv.heap import trim

_CONSTANT = 1e-5  # of the features' size: float32 rounding alone moves them by less


@dataclass(frozen=True)
class Moments:
    """Products of the searched features x and the conditioning features c, standardised. Constant ones count as 0."""

    count: int
    mean: Float[np.ndarray, " x"]
    scale: Float[np.ndarray, " x"]  # 1 / the standard deviation, or 0
    xx: Float[np.ndarray, "x x"]
    cx: Float[np.ndarray, "c x"]
    cc: Float[np.ndarray, "c c"]


class _Columns:
    """Sums are taken about the first row, so that a large mean does not swamp a small variance."""

    def __init__(self, origin: np.ndarray) -> None:
        self.origin, self.total, self.gram = origin.astype(float), np.zeros(len(origin)), np.zeros((len(origin),) * 2)

    def add(self, rows: np.ndarray) -> np.ndarray:
        shifted = rows - self.origin
        self.total += shifted.sum(axis=0)
        self.gram += shifted.T @ shifted
        return shifted

    def scale(self, count: int) -> np.ndarray:
        deviation = np.sqrt((self.gram.diagonal() / count - (self.total / count) ** 2).clip(min=0))
        size = np.sqrt(np.square(self.origin).sum() / max(1, len(self.origin)))
        return np.divide(1, deviation, out=np.zeros(len(deviation)), where=deviation > _CONSTANT * size)


def gather(chunks: Iterable[tuple[Float[np.ndarray, "row x"], Float[np.ndarray, "row c"]]]) -> Moments:
    count = 0
    for inputs, conditions in chunks:
        if not count:
            x, c = _Columns(inputs[0]), _Columns(conditions[0])
            cross = np.zeros((conditions.shape[1], inputs.shape[1]))
        cross += c.add(conditions).T @ x.add(inputs)
        trim()
        count += len(inputs)
    scales = {each: each.scale(count) for each in (x, c)}
    for product, rows, columns in ((x.gram, x, x), (cross, c, x), (c.gram, c, c)):
        product -= np.outer(rows.total / count, columns.total)
        product *= scales[rows][:, None]
        product *= scales[columns]
    return Moments(count, x.origin + x.total / count, scales[x], x.gram, cross, c.gram)
