"""In-context routing (Li et al., 2025): attention is biased along the directions that demonstrations use."""

import torch
from torch import Tensor

from interv.engine.tutor import Lesson
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.interventions.gated_routing import GatedRouting
from interv.methods.lab import Lab
from interv.methods.training import Course, Weights, train
from interv.theory.diagnostics import Subspace

_HIDDEN = 256


def _entropy(logits: Tensor) -> Tensor:
    return torch.distributions.Categorical(logits=logits, validate_args=False).entropy()


def fit(lab: Lab, *, epochs: int = 10, rank: int = 8) -> Intervention:
    sites = lab.sites("attn_logits")[2 * len(lab.anatomy.blocks) // 3 :]
    reads, parts = Site("resid_pre", sites[0].layer), [Site(kind, site.layer) for site in sites for kind in ("q", "k")]
    states = lab.engine.states(lab.write(lab.demos, lab.training), parts)
    axes = [Subspace.fit(each).directions[:rank] for each in states.values()]
    rank = max(1, min(map(len, axes)))
    padded = [
        torch.cat([each, each.new_zeros(rank, each.shape[1])])[:rank] for each in axes
    ]  # constant states have none
    bases = dict(zip(sites, zip(padded[::2], padded[1::2], strict=True), strict=True))
    read = lab.engine.states([each.alone for each in lab.lessons], [reads])[reads]
    mean, spread = read.mean(dim=0), read.std(dim=0).square().mean().sqrt().clamp(min=1e-6)
    inputs = dict(zip(lab.lessons, read, strict=True))
    lab.tutor.prepare(lab.lessons, explicit=False)

    def edit(weights: Weights) -> GatedRouting:
        first = weights["first"] / spread
        layers = [(first, weights["offset"] - first @ mean.to(first)), (weights["second"], weights["bias"])]
        return GatedRouting(bases, layers, reads=reads)

    def loss(weights: Weights, batch: list[Lesson]) -> Tensor:
        attempt = lab.tutor.attempt(batch, routing := edit(weights))
        doubt = (_entropy(attempt.logits) - _entropy(lab.tutor.logits(batch, explicit=False))).relu().mean()
        found = routing.coefficients(torch.stack([inputs[each] for each in batch])).values()
        alphas, gammas = map(torch.stack, zip(*map(routing.weights, found), strict=True))
        depths = torch.linspace(1, 3, len(sites), device=alphas.device)[:, None, None]
        return attempt.loss + 0.01 * doubt + 0.001 * (depths * alphas.abs()).mean() + 0.02 * gammas.mean()

    outputs = len(sites) * (rank + lab.anatomy.head_count("heads"))
    first = torch.randn(_HIDDEN, len(mean), generator=lab.random()) / len(mean) ** 0.5
    start = {"first": first, "offset": torch.zeros(_HIDDEN)}
    start |= {"second": torch.zeros(outputs, _HIDDEN), "bias": torch.zeros(outputs)}
    rates = dict.fromkeys(start, 1e-4)
    return train(lab, Course(weights=start, rates=rates, edit=edit, loss=loss, epochs=epochs, batch=4), lab.lessons)
