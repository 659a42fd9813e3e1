"""`compare`: each method fitted to the same splits, and scored on the same test queries."""

import os
import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from interv.comparison.parts import SOURCES, Fitted, Part, Parts
from interv.comparison.result import BASELINES, SELECTED, ZERO_SHOT, Comparison, Entry
from interv.engine.features import ImageStore
from interv.engine.kernels import fast_linear
from interv.hooks.anatomy import Anatomy
from interv.hooks.blocks import borrowed
from interv.interventions.base import Intervention
from interv.methods.catalog import Method, Wanted, chosen_methods, open_lab, plan
from interv.methods.lab import Lab
from interv.progress import Stages
from interv.report import folder
from interv.study.keys import CHOOSING, software
from interv.study.resampling import Estimate
from interv.tasks.example import Example
from interv.tasks.metrics import METRICS
from interv.tasks.scores import SCORES
from interv.tasks.splits import Splits, group_key
from interv.theory import statistics
from interv.theory.diagnose import run_episode
from interv.theory.episode import Episode
from interv.theory.results import EXPLICIT, Cost
from interv.theory.rule import Calibration
from interv.theory.run import Run, searching
from interv.theory.settings import Settings

_ANNOTATORS = 10  # of a VQA question


def compare(
    model: nn.Module,
    processor: Any,
    task: Iterable[Example] | Splits,
    *,
    methods: Wanted | None = None,
    original: bool = False,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Run published methods beside zero-shot, the demonstrations, our five families and the selector's pick.

    Args:
        methods: names, or options by name; by default the nine published ones and "tuned".
        original: keep each method's published timing, scale and learning rates, in place of choosing on validation.
        out: a folder for the result. Finished methods are kept there, so the same call resumes.
        settings: `shots`, `seed`, `queries` and the other settings of `iv.diagnose`.
    """
    chosen, episode = chosen_methods(methods), plan(model, processor, task, Settings(**settings))
    return run_comparison(model, episode, chosen, out, original=original, progress=progress)


def run_comparison(
    model: nn.Module,
    episode: Episode,
    methods: dict[str, Method],
    out: str | os.PathLike[str] | None,
    *,
    original: bool,
    progress: bool,
) -> Comparison:
    if out is not None:
        folder.require_writable(out)
    anatomy, stages, images = Anatomy(model), Stages(shown=progress), ImageStore()
    parts = Parts(None if out is None else Path(out, "parts"), anatomy, episode)

    # Each part has a lab of its own, so that none is timed on a teacher's outputs that another paid for.
    def lab() -> Lab:
        opened = open_lab(model, episode, stages, original=original, images=images)
        if episode.splits.demos[0].image is not None and not images.kept:  # so that no method's fit pays for it
            with stages.stage("Encoding images"), borrowed(anatomy), fast_linear(anatomy.device):
                for prompt in opened.write([], [*episode.splits.demos, *episode.splits.queries]):
                    opened.engine.features.of(prompt.pictures)
        return opened

    choosing = [getattr(episode.settings, name) for name in CHOOSING]
    ours, found = parts.get(["diagnosis", choosing], lambda: _diagnosed(lab(), episode, images)), Part()
    for name, method in methods.items():
        found |= parts.get([name, method.options, original], partial(_fitted, lab, episode, name, method))
    entries = _scored(found | ours, episode)
    settings = asdict(episode.settings) | {
        "model": anatomy.model.config.name_or_path,
        "dtype": str(anatomy.model.dtype).removeprefix("torch."),
        "device": str(anatomy.device),
        "original": original,
        "options": {name: method.options for name, method in methods.items()},
        "software": software(SOURCES),
    }
    baselines = {name: entries.pop(name) for name in BASELINES}
    result = Comparison(episode.task, baselines, entries, episode.splits, settings)
    if out is not None:
        result.save(out)
    return result


@torch.no_grad()
def _seconds_per_query(lab: Lab, edit: Intervention | None, *, explicit: bool = False) -> float:
    """One validation query with its answer, in a pass of its own. Its images are already encoded."""
    lesson = replace(lab.checks[0], alone=lab.checks[0].explicit) if explicit else lab.checks[0]
    return min(timeit.repeat(lambda: lab.tutor.attempt([lesson], edit, whole=True), number=1, repeat=4))


def _diagnosed(lab: Lab, episode: Episode, images: ImageStore) -> Part:
    stages, start = lab.stages.fresh(), time.perf_counter()
    report = run_episode(Run(lab.anatomy.model, episode, stages, images), Calibration.load())
    tracing, *_, testing = report.seconds.values()
    whole = time.perf_counter() - start - testing
    costs = {ZERO_SHOT: Cost(0, _seconds_per_query(lab, None), 0)}
    costs[EXPLICIT] = Cost(report.prompt_bytes, _seconds_per_query(lab, None, explicit=True), 0)
    part = {name: Fitted(name, report.predictions[name], cost, None) for name, cost in costs.items()}
    for name, family in report.families.items():
        # Other families start from a local search: a multi-site edit from its twin's, and routing from the conditional.
        needed = {name, "local_conditional" if name == "routing" else name.replace("multi", "local")}
        seconds = tracing + sum(report.seconds[searching(each)] for each in needed)
        cost = Cost(family.cost.bytes, _seconds_per_query(lab, family.intervention), seconds)
        part[name] = Fitted(name, report.predictions[name], cost, family.intervention)
    picked = part[report.recommendation.family]
    return part | {SELECTED: replace(picked, cost=replace(picked.cost, seconds_to_fit=whole))}


def _fitted(opened: Callable[[], Lab], episode: Episode, name: str, method: Method) -> Part:
    lab = opened()
    with lab.stages.stage(f"Fitting {name}"):
        start = time.perf_counter()
        edit = method.run(lab)
        cost = Cost(edit.nbytes, 0, time.perf_counter() - start)
        (answers,) = lab.engine.answer(lab.write([], episode.splits.test), [edit])
    return {name: Fitted(method.family, answers, replace(cost, seconds_per_query=_seconds_per_query(lab, edit)), edit)}


def _scored(found: Part, episode: Episode) -> dict[str, Entry]:
    test, metric = episode.splits.test, METRICS[str(episode.settings.scoring)]
    marks = {name: np.array(list(map(metric.correct, each.predictions, test)), float) for name, each in found.items()}
    clusters, baselines = list(map(group_key, test)), (marks[ZERO_SHOT], marks[EXPLICIT])

    suits = {
        "vqa": all(len(each.answers) == _ANNOTATORS and each.input for each in test),
        "cider": all(len(each.answers) > 1 and each.image is not None and not each.input for each in test),
    }

    def benchmark(score: str, predictions: list[str]) -> Estimate:
        values = SCORES[score].of(predictions, test)
        return Estimate(float(np.mean(values)), statistics.mean_interval(values, clusters, (0, max(1, *values))), 1)

    def entry(name: str, fitted: Fitted) -> Entry:
        gaps, seed = marks[name] - marks[SELECTED], episode.settings.seed
        return Entry(
            statistics.accuracy(marks[name], clusters),
            statistics.recovery(marks[name], *baselines),
            None if name in BASELINES else statistics.recovery_interval(marks[name], *baselines, clusters, seed=seed),
            difference=float(gaps.mean()),
            difference_interval=statistics.mean_interval(gaps, clusters, (-1, 1)),
            benchmark={SCORES[s].description: benchmark(s, fitted.predictions) for s in suits if suits[s]},
            **vars(fitted),
        )

    return {name: entry(name, each) for name, each in found.items()}
