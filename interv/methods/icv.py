"""In-context vectors (Liu et al., 2024): every MLP output is turned in the direction from inputs to outputs."""

from dataclasses import replace

import torch
from torch.nn.functional import normalize

from interv.engine.engine import Engine
from interv.hooks.sites import Site
from interv.interventions.base import Intervention
from interv.interventions.static import Static
from interv.methods.lab import Lab
from interv.tasks.example import Example
from interv.tasks.prompts import Prompter


def fit(lab: Lab, *, strength: float = 0.1) -> Intervention:
    own, stream = lab.engine.prompter, [Site("resid_pre", 0), *lab.sites("resid")]
    bare = Prompter(lab.anatomy.model.config, own.processor, replace(own.format, template="{input}{output}\n"))
    engine = Engine(lab.anatomy.model, bare, images=lab.engine.features.store)
    inputs, outputs = (
        torch.cat(list(engine.states(bare.prompts([], texts), stream).values()), dim=1)
        for texts in (lab.demos, [Example(demo.output) for demo in lab.demos])
    )
    change = outputs - inputs
    mean = change.mean(dim=0)
    component = torch.linalg.svd(change - mean, full_matrices=False).Vh[0]
    parts = (mean + component * (component @ mean).sign()).chunk(len(stream))[1:]  # a component's sign is arbitrary
    directions = dict(zip(lab.sites("mlp"), normalize(torch.stack(parts), dim=1), strict=True))
    return lab.best(
        Static({site: strength * factor * each for site, each in directions.items()}, at=at, operation="turn")
        for at in lab.tried("all", "last")
        for factor in lab.tried(1, 0.3)
    )
