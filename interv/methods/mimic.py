"""MimIC (Jiang et al., 2025): each head gains a vector, as much as demonstrations would have drawn its attention."""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from interv.engine.tutor import Lesson
from interv.interventions.base import Intervention
from interv.interventions.head_shift import HeadShift
from interv.methods.lab import Lab
from interv.methods.training import Course, Weights, train


def fit(lab: Lab, *, epochs: int = 10) -> Intervention:
    sites, aligned, heads = lab.sites("heads"), lab.sites("mlp"), lab.anatomy.head_count("heads")
    lab.tutor.prepare(lab.lessons, aligned)

    def edit(weights: Weights) -> HeadShift:
        return HeadShift({site: [each[site.layer] for each in weights.values()] for site in sites})

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        attempt = lab.tutor.attempt(batch, edit(weights), aligned, text=True)
        errors = [mse_loss(attempt.states[site], lab.tutor.states(batch, site)) for site in aligned]
        assert attempt.text_loss is not None
        return torch.stack(errors).mean() + 0.5 * attempt.text_loss

    noise = torch.randn(2, len(sites), heads, lab.anatomy.width(sites[0]) // heads, generator=lab.random())
    start = {"value": 0.001 * noise[0], "weight": 0.02 * noise[1], "bias": torch.zeros(len(sites), heads)}
    rates = dict.fromkeys(start, 5e-3)
    return train(lab, Course(weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=8), lab.lessons)
