"""What every retriever offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from jaxtyping import Float, Int

from interv.errors import IntervError
from interv.tasks.example import Example
from retrieval.pool import Pool

K = 20
_QUERIES_AT_ONCE = 1024

Ranking = tuple[np.ndarray, np.ndarray]  # rows of the pool, the best first, and their scores


@dataclass(frozen=True)
class Hit:
    id: int  # the example's position in the pool
    score: float
    example: Example


@dataclass(frozen=True, eq=False, repr=False)
class Hits:
    """Each query's examples, the best first. `hits[0]` is the first query's, as a list of `Hit`."""

    ids: Int[np.ndarray, "query k"]
    scores: Float[np.ndarray, "query k"]
    pool: Sequence[Example]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, query: int) -> list[Hit]:
        pairs = zip(self.ids[query].tolist(), self.scores[query].tolist(), strict=True)
        return [Hit(row, score, self.pool[row]) for row, score in pairs]

    def __iter__(self) -> Iterator[list[Hit]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Hits({len(self):,} queries, k = {self.ids.shape[1]})"


class Retriever(ABC):
    pool: Pool

    @property
    def examples(self) -> Sequence[Example]:
        return self.pool.examples

    def search(self, queries: Iterable[Example | str], k: int = K, *, exclude_self: bool = False) -> Hits:
        """Each query's k best examples. If the pool has fewer for some query, k is lowered to that.

        `exclude_self` leaves out the examples that have the query's own input and image.
        """
        barred = self.pool.same_query if exclude_self else lambda _: np.empty(0, int)
        found = list(self._ranked(Pool.of(queries, "queries"), k, barred))
        shape = len(found), min((len(rows) for rows, _ in found), default=0)
        ids = np.array([rows[: shape[1]] for rows, _ in found], dtype=np.int64).reshape(shape)
        return Hits(ids, np.array([scores[: shape[1]] for _, scores in found], float).reshape(shape), self.examples)

    def demos(
        self, query: Example | str | Iterable[Example | str], k: int = K, *, exclude_self: bool = False
    ) -> list[Example]:
        """In the order for a prompt: the best comes last, next to the query.

        Several queries, as for a diagnosis, get one set, to which each in turn gives its best.
        """
        asked = Pool.of([query] if isinstance(query, Example | str) else query, "queries")
        own = np.flatnonzero(np.isin(self.pool.keys["query"], asked.keys["query"]) & exclude_self)
        rankings = [rows.tolist() for rows, _ in self._ranked(asked, k, lambda _: own)]
        in_turn = dict.fromkeys(row for rows in zip(*rankings, strict=True) for row in rows)
        return [self.examples[row] for row in reversed([*in_turn][:k])]

    def _ranked(self, asked: Pool, k: int, barred: Callable[[int], np.ndarray]) -> Iterator[Ranking]:
        k = whole("k", k)
        self.check(asked)
        for start in range(0, len(asked), _QUERIES_AT_ONCE):
            part = asked.take(np.arange(start, min(start + _QUERIES_AT_ONCE, len(asked))))
            yield from self.rank(part, k, list(map(barred, part.keys["query"])))

    def check(self, queries: Pool) -> None:  # noqa: B027
        """Raise if one of them cannot be searched for."""

    @abstractmethod
    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterable[Ranking]:
        """For each query, up to k rows that are not among its `barred` ones."""

    def __len__(self) -> int:
        return len(self.pool)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} examples)"


def whole(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise IntervError(f"{name} is a whole number from {least}; got {value!r}.")
    return int(value)
