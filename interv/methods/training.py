"""The one training loop. Only an edit's own weights get gradients, so the model stays as it was."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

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
_CHECKED_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Course:
    weights: Weights  # at the start
    rates: dict[str, float]  # as published, by weight
    edit: Callable[[Weights], Intervention]
    loss: Callable[[Weights, list[Lesson]], Tensor]
    epochs: int
    batch: int
    warm_up: float = 0.1  # of the steps; a cosine follows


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
    runs = [_rounds(lab, course, lessons, factor) for factor in lab.tried(1, 10, 100)]
    first, run = min(((next(run), run) for run in runs), key=lambda pair: pair[0][0])
    if first[0] == math.inf:
        raise IntervError(f"Training overflows in {lab.anatomy.model.dtype}. Load the model in bfloat16 or float32.")
    best, waited = (_checked(lab, course, course.weights), course.weights), 0
    for latest in chain([first], run):
        best, waited = (latest, 0) if latest[0] < best[0] else (best, waited + 1)
        if waited == _PATIENCE:
            break
    if best[1] is course.weights:
        warnings.warn("Training did not help on validation, so the edit is as it started.", stacklevel=2)
    return course.edit({name: each.cpu() for name, each in best[1].items()})


def _rounds(lab: Lab, course: Course, lessons: Sequence[Lesson], factor: float) -> Iterator[tuple[float, Weights]]:
    """After each round, the loss on validation and the weights. It ends early if they stop being finite."""
    weights = {
        name: each.detach().to(lab.anatomy.device, copy=True).requires_grad_() for name, each in course.weights.items()
    }
    groups = [{"params": [each], "lr": factor * course.rates[name]} for name, each in weights.items()]
    optimiser, random = torch.optim.AdamW(groups, weight_decay=1e-3), lab.random()
    orders = (torch.randperm(len(lessons), generator=random) for _ in range(course.epochs))
    batches = [[lessons[index] for index in part] for order in orders for part in order.split(course.batch)]
    warm = max(1, round(course.warm_up * len(batches)))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, (1 + math.cos(math.pi * max(0, step - warm) / len(batches))) / 2)
    )
    steps = enumerate(batches)
    while round_ := list(islice(steps, max(_LEAST_ROUND, len(batches) // course.epochs))):
        for step, batch in round_:
            with torch.enable_grad():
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
    for start in range(0, len(lab.checks), _CHECKED_AT_ONCE):
        attempt = lab.tutor.attempt(lab.checks[start : start + _CHECKED_AT_ONCE], edit)
        total += float(attempt.loss) * len(attempt.targets)
    return total if math.isfinite(total) else math.inf
