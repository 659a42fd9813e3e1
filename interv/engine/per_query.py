"""Edits with one value for each query of a call, which the engine runs in batches of its own choosing."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from interv.errors import IntervError
from interv.hooks.edit import Edit, parts
from interv.hooks.sites import Site


def check_values(edit: Edit, queries: int) -> None:
    for part in parts(edit):
        values = {} if part.reads else part.values(None)
        if isinstance(part.at, Tensor) or any(
            value.ndim > site.axes + 1 or (site.has_keys and value.shape[-1] > 1) for site, value in values.items()
        ):
            raise IntervError(
                "This intervention has a mask, or a value for each token or key, which fits one particular batch. "
                "Use it with iv.intervene around your own call of the model."
            )
        for site, value in values.items():
            if value.ndim > site.axes and len(value) not in (1, queries):
                raise IntervError(f"There are {queries} queries and {len(value)} values at {site}. Give one for each.")


def values_for(edit: Edit, queries: slice | Tensor, state: Tensor | None) -> Mapping[Site, Tensor]:
    """The values for some of the queries, whose states are given if the edit reads any."""
    values = edit.values(state)
    if edit.reads:
        return values
    return {site: v[queries] if v.ndim > site.axes and len(v) > 1 else v for site, v in values.items()}


class Batched:
    """An edit as it applies to one slice of the queries."""

    def __init__(self, edit: Edit, queries: slice) -> None:
        self.edit, self.queries = edit, queries
        self.follow_up = next((Batched(part, queries) for part in parts(edit)[1:]), None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.edit, name)

    def values(self, state: Tensor | None) -> Mapping[Site, Tensor]:
        return values_for(self.edit, self.queries, state)
