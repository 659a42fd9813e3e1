"""Function vectors (Todd et al., 2024): the summed output of the heads that most restore a scrambled task."""

import torch
from torch import Tensor

from interv.hooks.blocks import Blocks, borrowed
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab


def head_means(lab: Lab) -> dict[Site, Tensor]:
    count = lab.anatomy.head_count("heads")
    return {
        Site("heads", site.layer, head): part
        for site, mean in lab.means(lab.sites("heads")).items()
        for head, part in enumerate(mean.chunk(count))
    }


def head_effects(lab: Lab, means: dict[Site, Tensor], prompts: int) -> dict[Site, float]:
    """How much each head's mean raises the right first token's probability, when the outputs shown are swapped."""
    edits = [None, *(Static({site: mean}, operation="replace") for site, mean in means.items())]
    queries, sets = lab.training[::-1][:prompts], lab.counterfactuals[:prompts]
    parts = [lab.write(demos, queries[number :: len(sets)]) for number, demos in enumerate(sets)]
    chances = torch.cat([lab.first_token_logprobs(part, edits) for part in parts if part], dim=1).exp().mean(dim=1)
    return dict(zip(means, (chances[1:] - chances[0]).tolist(), strict=True))


def fit(lab: Lab, *, heads: int = 10, prompts: int = 25) -> Intervention:
    means = head_means(lab)
    effects, vector = head_effects(lab, means, prompts), torch.zeros(lab.anatomy.hidden_size)
    with borrowed(lab.anatomy):
        for site in sorted(effects, key=effects.__getitem__, reverse=True)[:heads]:
            alone = torch.cat([mean * (other == site) for other, mean in means.items() if other.layer == site.layer])
            vector += Blocks(lab.anatomy).from_heads(site.layer, alone)
    return lab.best(Static({site: vector}, at=at) for at in lab.tried("answer", "last") for site in lab.sites("resid"))
