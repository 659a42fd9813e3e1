"""What a language model makes of some demonstrations."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from interv.engine.engine import Engine
from interv.engine.loading import load_model
from interv.engine.setup import open_engine
from interv.errors import IntervError
from interv.progress import Stages
from interv.tasks.example import Example

_AT_ONCE = 256  # prompts


def open_judge(model: Any, template: str | None) -> Engine:
    if not isinstance(model, Engine | tuple | str | os.PathLike):
        raise IntervError("This retriever learns from a language model. Pass model=, as a name or (model, processor).")
    if isinstance(model, Engine):
        if template is None:
            return model
        model = model.anatomy.model, model.prompter.processor
    engine = open_engine(*(model if isinstance(model, tuple) else load_model(model)), template=template)
    engine.require_head()
    return engine


def answer_losses(
    engine: Engine,
    examples: Sequence[Example],
    anchors: Int[np.ndarray, " anchor"],
    sets: Int[np.ndarray, "anchor set demo"],
    stages: Stages,
) -> Float[np.ndarray, "anchor set"]:
    """The mean loss of each anchor's output tokens after each of its sets, whose first demonstration stands last."""
    places = defaultdict(list)
    for anchor, number in np.ndindex(sets.shape[:2]):
        places[tuple(sets[anchor, number])].append((anchor, number))
    # Prompts with the same demonstrations share their prefix, and the others at least a batch.
    lone = [group[0] for group in places.values() if len(group) == 1]
    groups = [group for group in places.values() if len(group) > 1]
    groups += [lone[start : start + _AT_ONCE] for start in range(0, len(lone), _AT_ONCE)]
    losses, done, window = np.empty(sets.shape[:2]), 0, engine.prompter.window

    def text(row: int) -> Example:
        return replace(examples[row], image=None)

    with stages.stage(f"Scoring {losses.size:,} prompts"):
        for group in groups:
            queries = [text(anchors[anchor]) for anchor, _ in group]
            answers = [engine.answer_ids(query, query.output, ended=True) for query in queries]
            prompts = [
                engine.prompter.within(list(map(text, sets[place][::-1])), query, tokens=window, room=len(answer))[0]
                for place, query, answer in zip(group, queries, answers, strict=True)
            ]
            scores = engine.score(prompts, [None], [[answer] for answer in answers])[0, :, 0].numpy()
            losses[tuple(np.transpose(group))] = -scores / list(map(len, answers))
            stages.advance((done := done + len(group)) / losses.size)
    if not np.isfinite(losses).all():
        raise IntervError(f"The model overflows in {engine.anatomy.model.dtype}. Load it in bfloat16 or float32.")
    return losses
