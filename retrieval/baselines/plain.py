"""Retrievers that need no model."""

import re
from collections.abc import Callable, Iterable, Iterator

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


def words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text.casefold())


def bm25(texts: Iterable[str]) -> Callable[[str], np.ndarray]:
    """From a query to each text's score: Lucene's variant, with k1 = 1.5 and b = 0.75."""
    import bm25s

    (index := bm25s.BM25(dtype="float64")).index(list(map(words, texts)), show_progress=False)
    return lambda query: index.get_scores(words(query))


class BM25(Retriever):
    def __init__(self, pool: Pool) -> None:
        pool.require("input", "BM25")
        self.pool, self._scores = pool, bm25(example.input for example in pool.examples)

    def check(self, queries: Pool) -> None:
        queries.require("input", "BM25")

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterator[Ranking]:
        for query, bar in zip(queries.examples, barred, strict=True):
            yield self.pool.best(np.arange(len(self)), self._scores(query.input), k, bar)
