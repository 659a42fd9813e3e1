"""Examples with hashes of their content, which stand in for their position wherever an order is needed."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.images import content_key
from interv.tasks.task import as_examples

# "query" is the input with the image. "image" is 0 if there is none.
KEYS = np.dtype([(name, "<u8") for name in ("input", "output", "image", "query", "example")])


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little")


class Lazy(Sequence[Example]):
    """Examples that are fetched one at a time."""

    @abstractmethod
    def fetch(self, row: int) -> Example: ...

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        return list(map(self.fetch, rows)) if isinstance(rows, range) else self.fetch(rows)


class Joined(Lazy):
    """The first part may be on the disk, and is left there."""

    def __init__(self, first: Sequence[Example], rest: Sequence[Example]) -> None:
        self.first: Sequence[Example] = first.first if isinstance(first, Joined) else first
        self.rest: list[Example] = [*(first.rest if isinstance(first, Joined) else ()), *rest]

    def __len__(self) -> int:
        return len(self.first) + len(self.rest)

    def fetch(self, row: int) -> Example:
        return self.first[row] if row < len(self.first) else self.rest[row - len(self.first)]


@dataclass(frozen=True, eq=False, repr=False)
class Pool:
    examples: Sequence[Example]
    keys: np.ndarray

    @classmethod
    def of(cls, items: Iterable[Example | str], what: str) -> "Pool":
        """Raises on an example with nothing to go by, or whose image is missing."""
        examples, images = as_examples(items, what), dict[Any, int]()

        def keys(example: Example) -> tuple[int, ...]:
            if example.image is None and not example.input.strip():
                raise IntervError(f"{example.where} has no input and no image. Fill one in or remove it.")
            if (handle := example.image_handle) not in images:
                images[handle] = 0 if example.image is None else digest(content_key(example))
            query = digest(example.input, images[handle])
            whole = digest(query, example.output, example.answers, example.options)
            return digest(example.input), digest(example.output), images[handle], query, whole

        return cls(examples, np.fromiter(map(keys, examples), KEYS, len(examples)))

    @classmethod
    def labelled(cls, items: Iterable[Example]) -> "Pool":
        if not len(pool := cls.of(items, "The pool")):
            raise IntervError("The pool is empty. Give at least one example.")
        for example in pool.examples:
            if not example.output.strip():
                raise IntervError(f"{example.where} has no output, so it cannot be a demonstration. Give it one.")
        return pool

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: "Pool") -> "Pool":
        return Pool(Joined(self.examples, other.examples), np.concatenate([self.keys, other.keys]))

    @property
    def has_images(self) -> bool:
        return bool(self.keys["image"].any())

    def take(self, rows: np.ndarray) -> "Pool":
        return Pool([self.examples[row] for row in rows.tolist()], self.keys[rows])

    def distinct(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """One row for each value of a key, in an order that only content decides, and each row's place among those."""
        _, rows, places = np.unique(self.keys[name], return_index=True, return_inverse=True)
        return rows, places

    def by_length(self) -> np.ndarray:
        """The rows in an order that only content decides, and that leaves little to pad."""
        lengths = np.array([len(each.input) for each in self.examples])
        return np.lexsort((self.keys["example"], self.keys["query"], lengths))

    def same_query(self, key: int) -> np.ndarray:
        order, keys = self._queries
        return order[keys.searchsorted(np.uint64(key)) : keys.searchsorted(np.uint64(key), side="right")]

    @cached_property
    def _queries(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.keys["query"].argsort()
        return order, self.keys["query"][order]

    def best(self, rows: np.ndarray, scores: np.ndarray, k: int, barred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The k of these rows that score highest. Ties go by content, and between copies to the earlier row."""
        kept = ~np.isin(rows, barred)
        if kept.sum() > k:
            kept &= scores >= np.partition(scores[kept], -k)[-k]
        rows, scores = rows[kept], scores[kept]
        order = np.lexsort((rows, self.keys["example"][rows], -scores))[:k]
        return rows[order], scores[order]

    def require(self, part: str, user: str) -> None:
        """Raise unless every example has an "input" or an "image"."""
        for example in self.examples:
            if example.image is None if part == "image" else not example.input.strip():
                raise IntervError(f"{example.where} has no {part}, which {user} needs. Give it one, or remove it.")
