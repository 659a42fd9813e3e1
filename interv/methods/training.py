"""The one training loop. Only an edit's own weights get gradients, so the model stays as it was."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from interv.engine.tutor import Lesson
from interv.errors import IntervError
from interv.interventions.base import Intervention
from interv.methods.lab import Lab

Weights = dict[str, Tensor]

_LEAST_ROUND = 12  # steps between two looks at validation
_PATIENCE = 3  # rounds
_CHECKED_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class Course:
    weights: Weights  # at the start
    rates: dict[str, float]  # as published, by weight
    edit: Callable[[Weights], Intervention]
    loss: Callable[[Weights, list[Lesson]], Tensor]
    epochs: int
    batch: int
    warm_up: float = 0.1  # of the steps; a cosine follows
    factors: tuple[float, ...] = (1, 10, 100)  # of the rates, to try
    late: bool = False  # the edit spares the prompts, so batches stay together and each prompt is run once


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher ‖ student) from logits, averaged over the tokens."""
    return kl_div(student.log_softmax(dim=-1), teacher.log_softmax(dim=-1), log_target=True, reduction="batchmean")


def train(lab: Lab, course: Course, lessons: Sequence[Lesson]) -> Intervention:
    """The edit under which validation's right answers were likeliest.

    Published rates suit far longer runs on far larger models, so 1, 10 and 100 times them are tried for one round, and
    the best of those goes on.
    """
    if course.epochs < 1:
        raise IntervError(f"epochs is at least 1; got {course.epochs}.")
    if course.late:
        lab.tutor.hold([*_batched(lessons, course.batch), *_batched(lab.checks, _CHECKED_AT_ONCE)])
    runs = [_rounds(lab, course, lessons, factor) for factor in lab.tried(*course.factors)]
    first, run = min(((next(run), run) for run in runs), key=lambda pair: pair[0][0])
    if first[0] == math.inf:
        raise IntervError(f"Training overflows in {lab.anatomy.model.dtype}. Load the model in bfloat16 or float32.")
    best, waited = first, 0  # a loss other than the answers' own can make them less likely at first
    for latest in run:
        best, waited = (latest, 0) if latest[0] < best[0] else (best, waited + 1)
        if waited == _PATIENCE:
            break
    if not best[0] < (start := _checked(lab, course, course.weights)):
        warnings.warn("Training did not help on validation, so the edit is as it started.", stacklevel=2)
        best = start, course.weights
    return course.edit({name: each.cpu() for name, each in best[1].items()})


def _batched(lessons: Sequence[Lesson], size: int) -> list[list[Lesson]]:
    return [list(lessons[start : start + size]) for start in range(0, len(lessons), size)]


def _epoch(lessons: Sequence[Lesson], course: Course, random: torch.Generator) -> list[list[Lesson]]:
    def shuffled(items: Sequence[Any]) -> list[Any]:
        return [items[index] for index in torch.randperm(len(items), generator=random)]

    return shuffled(_batched(lessons, course.batch)) if course.late else _batched(shuffled(lessons), course.batch)


def _rounds(lab: Lab, course: Course, lessons: Sequence[Lesson], factor: float) -> Iterator[tuple[float, Weights]]:
    """After each round, the loss on validation and the weights. It ends early if they stop being finite."""
    weights = {
        name: each.detach().to(lab.anatomy.device, copy=True).requires_grad_() for name, each in course.weights.items()
    }
    groups = [{"params": [each], "lr": factor * course.rates[name]} for name, each in weights.items()]
    optimiser, random = torch.optim.AdamW(groups, weight_decay=1e-3), lab.random()
    epochs = [_epoch(lessons, course, random) for _ in range(course.epochs)]
    batches = list(chain(*epochs))
    # A rate that is judged while it still warms up may diverge at its peak.
    warm = max(1, min(round(course.warm_up * len(batches)), len(batches) if lab.original else _LEAST_ROUND // 2))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, (1 + math.cos(math.pi * max(0, step - warm) / len(batches))) / 2)
    )
    steps = enumerate(batches)
    while round_ := list(islice(steps, max(_LEAST_ROUND, len(batches) // course.epochs))):
        for step, batch in round_:
            with torch.enable_grad(), lab.stages.still():
                gradients = torch.autograd.grad(
                    course.loss(weights, batch), list(weights.values()), materialize_grads=True
                )
            for each, gradient in zip(weights.values(), gradients, strict=True):
                each.grad = gradient
            if not torch.nn.utils.clip_grad_norm_(weights.values(), 1).isfinite():
                yield math.inf, course.weights
                return
            optimiser.step()
            schedule.step()
            lab.stages.advance(step / len(batches))
        snapshot = {name: each.detach().clone() for name, each in weights.items()}
        yield _checked(lab, course, snapshot), snapshot


@torch.no_grad()
def _checked(lab: Lab, course: Course, weights: Weights) -> float:
    edit, total = course.edit(weights), 0.0
    for batch in _batched(lab.checks, _CHECKED_AT_ONCE):
        with lab.stages.still():
            attempt = lab.tutor.attempt(batch, edit)
        total += float(attempt.loss) * len(attempt.targets)
    return total if math.isfinite(total) else math.inf
