"""Multimodal task vectors (Huang et al., 2024): some heads, found by REINFORCE, are held at their means."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.distributions import Bernoulli

from interv.hooks.sites import Site
from interv.interventions.affine import Affine
from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab

_FINAL_MASKS, _FINAL_QUERIES = 10, 50


def surrogate(chances: Float[Tensor, "layer head"], masks: Tensor, losses: Float[Tensor, " mask"]) -> Tensor:
    """Its gradient is REINFORCE's estimate of that of the expected loss."""
    advantages = (losses - losses.mean()) / (losses.std() + 1e-3)
    return advantages @ Bernoulli(chances).log_prob(masks).sum(dim=(1, 2))


def fit(lab: Lab, *, steps: int = 600, masks: int = 32) -> Intervention:
    sites, random, prompts = lab.sites("heads"), lab.random(), [each.alone for each in lab.lessons]
    lab.tutor.hold([each] for each in lab.lessons)
    means = torch.stack(list(lab.means(sites).values())).unflatten(1, (lab.anatomy.head_count("heads"), -1))

    def holding(mask: Tensor) -> Affine:
        """One edit a layer is far cheaper to sweep than one a head."""
        held = mask[:, :, None].expand_as(means)
        return Affine(
            *(dict(zip(sites, each.flatten(1), strict=True)) for each in (1 - held, held * means)), at="answer"
        )

    def drawn(chances: Tensor, count: int) -> Tensor:
        return chances.detach().expand(count, -1, -1).bernoulli(generator=random)

    with torch.enable_grad():
        logits = torch.full(means.shape[:2], -1.0, requires_grad=True)
        optimiser = torch.optim.Adam([logits], lr=0.1)
        for step in range(steps):
            tried = drawn(chances := logits.sigmoid().clamp(0.001, 0.999), max(2, masks))
            lab.stages.advance(step / steps)
            with lab.stages.still():
                losses = -lab.first_token_logprobs([prompts[step % len(prompts)]], list(map(holding, tried)))[:, 0]
            optimiser.zero_grad()
            surrogate(chances, tried, losses).backward()
            optimiser.step()
    tried = drawn(logits.sigmoid(), _FINAL_MASKS)
    tried.flatten(1)[:, logits.argmax()] = 1  # so that none is empty
    mask = tried[lab.first_token_logprobs(prompts[:_FINAL_QUERIES], list(map(holding, tried))).mean(dim=1).argmax()]
    held = {Site("heads", layer, head): means[layer, head] for layer, head in mask.nonzero().tolist()}
    return lab.best(Static(held, at=at, operation="replace") for at in lab.tried("answer", "last"))
