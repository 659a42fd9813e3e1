"""Features that are computed once, and kept in a temporary file rather than in memory."""

import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_IN_MEMORY = 2**22  # bytes, so that a search needs no disk


class Memo:
    def __init__(self, encode: Callable[[list[Any]], np.ndarray]) -> None:
        self.encode = encode
        self._places: dict[int, int] = {}
        self._pinned = 0
        self._file: Any = tempfile.SpooledTemporaryFile(_IN_MEMORY, buffering=2**12)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __call__(self, keys: Sequence[int], items: Sequence[Any]) -> np.ndarray:
        """A row for each item. Items with the same key have the same features."""
        if missing := {key: item for key, item in zip(keys, items, strict=True) if key not in self._places}:
            self.put(list(missing), self.encode(list(missing.values())))
        rows = np.empty((len(keys), *self._shape), dtype=np.float32)
        for key, row in zip(keys, rows, strict=True):
            self._file.seek(self._places[key] * row.nbytes)
            self._file.readinto(row.data)
        return rows

    def put(self, keys: Sequence[int], rows: np.ndarray) -> None:
        """For keys that are new and distinct."""
        rows, start = np.ascontiguousarray(rows, dtype=np.float32), len(self._places)
        self._shape = rows.shape[1:]
        self._file.seek(start * rows[0].nbytes)
        self._file.write(rows.data)
        self._places.update({key: start + place for place, key in enumerate(keys)})

    def pin(self) -> None:
        """What it holds now outlasts `forget`."""
        self._pinned = len(self._places)

    def forget(self) -> None:
        while len(self._places) > self._pinned:
            self._places.popitem()
