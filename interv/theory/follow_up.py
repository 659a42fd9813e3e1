"""A fixed vector for the generated tokens.

An edit at the last prompt token can get an answer's first token right and leave the model talking on, because the
demonstrations also said where answers end. That part of their effect lies at later tokens, and is fitted there.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from interv.engine.engine import Engine
from interv.hooks.sites import Site
from interv.interventions.static import Static
from interv.tasks.example import Example
from interv.tasks.prompts import Prompt


def fit_follow_ups(
    engine: Engine, demos: Sequence[Example], queries: Sequence[Example], sites: Sequence[Site], *, seed: int
) -> list[Static]:
    """At each site, the mean total change at one randomly drawn token of each query's right answer."""
    rng = random.Random(seed)
    answers = [engine.answer_ids(query, query.output) for query in queries]
    begun = [np.array(answer[: rng.randint(1, len(answer))], dtype=np.int32) for answer in answers]
    change = engine.zeros(len(queries), sites)
    for shown, weight in ((demos, 1), ((), -1)):
        prompts = zip(engine.prompter.prompts(shown, queries), begun, strict=True)
        engine.accumulate([replace(p, ids=np.concatenate([p.ids, ids])) for p, ids in prompts], change, weight=weight)
    return [Static({site: change[site].double().mean(dim=0).float()}, at="generated") for site in sites]


def best_follow_up(engine: Engine, prompts: Sequence[Prompt], candidates: list[Static]) -> Static | None:
    """The one under which the right answers are likeliest to go on and end as they should; None if none helps."""
    edits = [None, *candidates]
    answers = [[engine.answer_ids(prompt.query, prompt.query.output, ended=True)] for prompt in prompts]
    return edits[engine.score(prompts, edits, answers).sum(dim=(1, 2)).nan_to_num(nan=-np.inf).argmax()]
