"""Implicit in-context learning (Li et al., 2025): every branch is mixed with its mean over single demonstrations."""

import torch
from torch import Tensor

from interv.engine.tutor import Lesson
from interv.interventions.affine import Affine
from interv.interventions.base import Intervention
from interv.methods.lab import Lab
from interv.methods.training import Course, Weights, train

_NOISE = 1e-3


class _Noisy(Affine):
    random: torch.Generator

    def _operate(self, activation: Tensor, value: Tensor) -> Tensor:
        mixed = super()._operate(activation, value)
        noise = torch.randn(mixed.shape, generator=self.random, device=self.random.device).to(mixed)
        return mixed + _NOISE * mixed.detach().norm(dim=-1, keepdim=True) * noise


def fit(lab: Lab, *, epochs: int = 100) -> Intervention:
    sites, lessons, random = (
        lab.sites("attn", "mlp"),
        lab.tutor.lessons(lab.demos),
        torch.Generator(lab.anatomy.device).manual_seed(lab.seed),
    )
    means = torch.stack(list(lab.means(sites, [each.read(each.alone, ended=True) for each in lessons]).values()))

    def edit(weights: Weights, kind: type[Affine] = Affine) -> Affine:
        shifts = weights["lambda"][:, None] * means.to(weights["lambda"])
        return kind(*(dict(zip(sites, each, strict=True)) for each in (weights["beta"], shifts)), at="all")

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        (noisy := edit(weights, _Noisy)).random = random  # type: ignore[assignment]
        return lab.tutor.attempt(batch, noisy).loss

    start = {"beta": torch.ones(len(sites)), "lambda": torch.full([len(sites)], 0.1)}
    rates = dict.fromkeys(start, 0.01)
    course = Course(weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=2, warm_up=0.05)
    return train(lab, course, lessons)
