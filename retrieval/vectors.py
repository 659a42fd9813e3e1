"""Nearest neighbours by dot product."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from retrieval.pool import Pool

_SCORES_AT_ONCE = 2**24
_ROUNDING = 1e-4  # far more than float32 loses in a product of unit vectors
_LEAST_VISITS = 128


def unit(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis. A vector of zeros stays one, and so scores 0 with everything."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors / np.where(norms > 0, norms, 1)).astype(np.float32)


def dots(rows: Float[np.ndarray, "row width"], query: Float[np.ndarray, " width"]) -> Float[np.ndarray, " row"]:
    """Equal rows get equal scores. A matrix product rounds by a row's position, and would break their tie."""
    return (rows.astype(np.float64) * query).sum(axis=1)


def nearest(
    pool: Pool, vectors: np.ndarray, queries: np.ndarray, k: int, barred: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = max(1, _SCORES_AT_ONCE // len(vectors))
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        for query, rough, bar in zip(queries[part], queries[part] @ vectors.T, barred[part], strict=True):
            depth = min(k + len(bar), len(rough))
            rows = np.flatnonzero(rough >= np.partition(rough, -depth)[-depth] - _ROUNDING)
            yield pool.best(rows, dots(vectors[rows], query), k, bar)


def approximately_nearest(
    pool: Pool, vectors: np.ndarray, queries: np.ndarray, k: int, barred: list[np.ndarray], graph: Any
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Among the neighbours that a FAISS graph finds, or exactly if it finds too few."""
    depth = graph.hnsw.efSearch = max(_LEAST_VISITS, 4 * min(k, len(vectors)))
    for query, rows, bar in zip(queries, graph.search(queries, depth)[1], barred, strict=True):
        rows = np.setdiff1d(rows[rows >= 0], bar)
        if len(rows) < k:
            yield from nearest(pool, vectors, query[None], k, [bar])
        else:
            yield pool.best(rows, dots(vectors[rows], query), k, bar)
