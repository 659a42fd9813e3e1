"""Many edits on the same zero-shot queries."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from interv.engine.setup import open_engine, require_queries
from interv.errors import IntervError
from interv.hooks.edit import Edit
from interv.tasks.example import Example


@dataclass(frozen=True, repr=False)
class Sweep:
    """The log-probability of each gold answer's first token. It ranks edits; it is not an accuracy."""

    logprob: Float[Tensor, "intervention query"]

    def __repr__(self) -> str:
        return f"Sweep({self.logprob.shape[0]} interventions, {self.logprob.shape[1]} queries)"


def sweep(
    model: nn.Module,
    processor: Any,
    queries: Iterable[Example],
    interventions: Iterable[Edit | None],
    *,
    template: str | None = None,
    image_size: int | None = None,
    tiling: bool | None = None,
    fast: bool = True,
    batch_tokens: int | None = None,
) -> Sweep:
    """Score each intervention separately on each query. None stands for the unedited model."""
    asked, edits = require_queries(queries), list(interventions)
    if not edits:
        raise IntervError("There are no interventions to sweep. Give at least one.")
    format = {"template": template, "image_size": image_size, "tiling": tiling}
    engine = open_engine(model, processor, edits, fast=fast, batch_tokens=batch_tokens, **format)
    prompts = engine.prompter.prompts([], asked, room=1)
    firsts = [[engine.answer_ids(query, query.output)[:1]] for query in asked]
    return Sweep(engine.score(prompts, edits, firsts)[:, :, 0])
