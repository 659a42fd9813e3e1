"""Training an edit that was fitted in closed form a little further."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from interv.engine.branches import can_branch
from interv.engine.tutor import Lesson
from interv.errors import IntervError
from interv.hooks.edit import check_edit
from interv.interventions.base import Intervention
from interv.methods.catalog import open_lab, plan
from interv.methods.training import Course, Weights, divergence, train
from interv.progress import Stages
from interv.tasks.example import Example
from interv.tasks.splits import Splits
from interv.theory.settings import Settings

_RATE = 1e-3  # of each tensor's own size


def _rebuilt(edit: Intervention, tensors: dict[str, Tensor]) -> Intervention:
    built = edit.from_tensors(list(edit.sites), edit.reads, tensors, at=edit.at, operation=edit.operation)
    if edit.follow_up is not None:
        own = {name.removeprefix("follow_up."): each for name, each in tensors.items() if name.startswith("follow_up.")}
        built.follow_up = _rebuilt(edit.follow_up, own)
    return built


@torch.inference_mode(False)
def refine(
    model: nn.Module,
    processor: Any,
    splits: Splits | Iterable[Example],
    intervention: Intervention,
    *,
    epochs: int = 10,
    progress: bool = True,
) -> Intervention:
    """A copy of the edit, distilled from the demonstrations on the splits that it was fitted to (`report.splits`)."""
    if not isinstance(splits, Splits):
        raise IntervError("Give the edit's own splits, as in report.splits, so that its test queries stay unseen.")
    prompt = intervention.format
    shown = {name: getattr(prompt, name) for name in ("template", "image_size", "tiling")} if prompt else {}
    lab = open_lab(model, plan(model, processor, splits, replace(Settings(), **shown)), Stages(shown=progress))
    check_edit(lab.anatomy, intervention)
    given = {name: each.detach().clone() for name, each in intervention.state_dict().items()}
    sizes = {
        name: each.square().mean().sqrt() for name, each in given.items() if each.is_floating_point() and each.numel()
    }

    def edit(weights: Weights) -> Intervention:
        return _rebuilt(intervention, given | {n: given[n].to(w) + sizes[n].to(w) * w for n, w in weights.items()})

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        attempt = lab.tutor.attempt(batch, edit(weights))
        return divergence(lab.tutor.logits(batch), attempt.logits) + 0.5 * attempt.loss

    start, rates = {name: torch.zeros_like(given[name]) for name in sizes}, dict.fromkeys(sizes, _RATE)
    with lab.stages.stage("Refining"):
        lab.tutor.prepare(lab.lessons)
        course = Course(
            weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=8, late=can_branch(intervention)
        )
        refined = lab.signed(train(lab, course, lab.lessons))
    refined.format = prompt or refined.format
    return refined
