"""Retrievers that need no model."""

import re
from collections.abc import Iterator

import numpy as np

from retrieval.pool import Pool
from retrieval.retriever import Ranking, Retriever, whole


class Random(Retriever):
    """Each query has its own draw, which its content and the seed decide."""

    def __init__(self, pool: Pool, *, seed: int = 0) -> None:
        self.pool, self.seed, self._rows = pool, whole("seed", seed, least=0), pool.by_length()

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterator[Ranking]:
        for key, bar in zip(queries.keys["query"].tolist(), barred, strict=True):
            yield self.pool.best(self._rows, np.random.default_rng([self.seed, key]).random(len(self)), k, bar)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text.casefold())


class BM25(Retriever):
    """Lucene's variant, with k1 = 1.5 and b = 0.75, on words and punctuation in any case."""

    def __init__(self, pool: Pool) -> None:
        import bm25s

        pool.require("input", "BM25")
        self.pool, self._index = pool, bm25s.BM25(dtype="float64")
        self._index.index([_words(example.input) for example in pool.examples], show_progress=False)

    def check(self, queries: Pool) -> None:
        queries.require("input", "BM25")

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterator[Ranking]:
        for query, bar in zip(queries.examples, barred, strict=True):
            yield self.pool.best(np.arange(len(self)), self._index.get_scores(_words(query.input)), k, bar)
