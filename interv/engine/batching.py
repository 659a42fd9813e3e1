"""Batches sized by a token budget that shrinks when memory runs out."""

from collections.abc import Callable, Sequence

import torch

from interv.errors import IntervError


class Budget:
    def __init__(self, tokens: int) -> None:
        if tokens < 1:
            raise IntervError(f"batch_tokens must be at least 1; got {tokens}.")
        self.tokens = tokens

    def each(self, costs: Sequence[int], work: Callable[[slice], None]) -> None:
        """Call `work` on consecutive slices of the items. It must be safe to repeat after an out-of-memory error."""
        start = 0
        while start < len(costs):
            stop, spent = start + 1, costs[start]
            while stop < len(costs) and spent + costs[stop] <= self.tokens:
                spent += costs[stop]
                stop += 1
            try:
                work(slice(start, stop))
                start = stop
            except (torch.OutOfMemoryError, RuntimeError) as error:
                exhausted = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
                # A lone item may still shrink: its edits are batched by this budget too.
                if not exhausted or (stop == start + 1 and self.tokens <= max(1, spent)):
                    raise
                self.tokens = max(1, min(spent, self.tokens) // 2)
