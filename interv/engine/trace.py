"""The same queries under demonstrations, under their counterfactuals, and alone."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from interv.engine.engine import Engine
from interv.engine.setup import checked_demos, open_engine, require_queries
from interv.engine.traces import Traces
from interv.errors import IntervError
from interv.hooks import anatomy
from interv.hooks.sites import Site
from interv.tasks import counterfactuals as swaps
from interv.tasks.example import Example
from interv.tasks.keys import key_labels
from interv.tasks.prompts import Prompt, Prompter


def counterfactual_demos(prompter: Prompter, demos: Sequence[Example], count: int, seed: int) -> list[list[Example]]:
    if count < 0:
        raise IntervError(f"counterfactuals is a count from 0; got {count}.")
    return swaps.counterfactuals(demos, count, length=lambda text: len(prompter.answer_ids(demos[0], text)), seed=seed)


def trace_contexts(
    engine: Engine,
    demos: Sequence[Example],
    swapped: list[list[Example]],
    queries: Sequence[Example],
    sites: list[Site],
    *,
    all_keys: bool = True,
) -> Traces:
    """Without `all_keys`, attention logits are kept only for the keys that a zero-shot prompt has too."""
    prompter = engine.prompter
    prompts, alone = prompter.prompts(demos, queries), prompter.prompts([], queries)
    longest = max(prompts, key=lambda prompt: len(prompt.ids))
    mismatch = [len(prompter.prompts(each, [longest.query])[0].ids) - len(longest.ids) for each in swapped]
    width = max(len(prompt.ids) for prompt in (prompts if all_keys else alone))
    explicit = engine.states(prompts, sites, keys=width)
    counterfactual = engine.zeros(len(queries), sites if swapped else [], keys=width)
    shared = np.array(list(map(Prompt.shared_ending, alone, prompts)))
    # Few labels have few derangements, and one that repeats is run once.
    keys = [tuple(demo.output for demo in each) for each in swapped]
    for key, repeats in Counter(keys).items():
        prompts = prompter.prompts(swapped[keys.index(key)], queries)
        engine.accumulate(prompts, counterfactual, weight=repeats / len(swapped))
        shared = np.minimum(shared, list(map(Prompt.shared_ending, alone, prompts)))
    traces = Traces(explicit, counterfactual, engine.states(alone, sites), list(queries), swapped, mismatch)
    if not any(site.has_keys for site in sites):
        return traces
    labels = {"zero_shot": key_labels(prompter, [], queries)}
    if all_keys:
        labels["explicit"] = key_labels(prompter, demos, queries)
    if all_keys and swapped:
        labels["counterfactual"] = _agreed([key_labels(prompter, each, queries) for each in swapped], width)
    behind = np.arange(labels["zero_shot"].shape[1])[::-1]
    own = np.isin(labels["zero_shot"], ("query", "image")) & (behind < shared[:, None])
    return replace(traces, keys=labels, own_keys=torch.from_numpy(own & (behind < (engine.anatomy.window or np.inf))))


def _agreed(labels: list[np.ndarray], width: int) -> np.ndarray:
    """Outputs of unequal length move the tokens between them, so counterfactuals can differ in what a key is."""
    aligned = (np.pad(each, ((0, 0), (width, 0)), constant_values="padding")[:, -width:] for each in labels)
    return reduce(lambda one, other: np.where(one == other, one, "mixed"), aligned)


def trace(
    model: nn.Module,
    processor: Any,
    demos: Iterable[Example],
    queries: Iterable[Example | str],
    *,
    sites: Site | Iterable[Site] | None = None,
    counterfactuals: int = 5,
    seed: int = 0,
    template: str | None = None,
    image_size: int | None = None,
    tiling: bool | None = None,
    fast: bool = True,
    batch_tokens: int | None = None,
) -> Traces:
    """Record `sites` (by default every `attn`, `mlp` and `resid`) for each query in the three contexts."""
    shown, asked = checked_demos(demos), require_queries(queries)
    if not shown:
        raise IntervError("A trace needs at least one demonstration. Give some in demos.")
    engine = open_engine(
        model, processor, template=template, image_size=image_size, tiling=tiling, fast=fast, batch_tokens=batch_tokens
    )
    found = anatomy.sites(model) if sites is None else engine.anatomy.checked(sites)
    return trace_contexts(
        engine, shown, counterfactual_demos(engine.prompter, shown, counterfactuals, seed), asked, found
    )
