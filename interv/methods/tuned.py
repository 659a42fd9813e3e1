"""Our own trained edit: a vector at every layer for the last prompt token, and another for the generated tokens.

It leaves the rest of the prompt alone. So each prompt is run once, and a step costs only the answers' tokens.
"""

import torch
from torch import Tensor

from interv.engine.tutor import Lesson
from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab
from interv.methods.training import Course, Weights, train

_SIZED_ON = 16  # queries


def fit(lab: Lab, *, epochs: int = 4, rate: float = 0.01) -> Intervention:
    sites = lab.sites("resid")
    states = lab.engine.states([each.alone for each in lab.lessons[:_SIZED_ON]], sites)
    # Steps are in units of a layer's typical feature, which its few huge ones must not decide.
    sizes = torch.stack([each.abs().median() for each in states.values()])[:, None]

    def edit(weights: Weights) -> Static:
        last, generated = (dict(zip(sites, each * sizes.to(each), strict=True)) for each in weights.values())
        (whole := Static(last)).follow_up = Static(generated, at="generated")
        return whole

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        return lab.tutor.attempt(batch, edit(weights)).loss

    start = {name: torch.zeros(len(sites), lab.anatomy.hidden_size) for name in ("last", "generated")}
    rates = dict.fromkeys(start, rate)
    course = Course(weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=8, factors=(1,), late=True)
    return train(lab, course, lab.lessons)
