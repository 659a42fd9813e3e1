"""MLSM (Liu et al., 2025): a few layers' similarities, mixed for each query so that the layers agree with the mix."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interv.progress import Stages
from interv.tasks.example import Example
from retrieval.baselines.dense import TopK
from retrieval.cora.layers import choose_layers
from retrieval.cora.settings import Settings
from retrieval.encoder import Encoder
from retrieval.pool import Pool
from retrieval.retriever import Ranking
from retrieval.vectors import nearest

_TEMPERATURE, _RATE, _STEPS, _SAMPLE = 0.01, 0.1, 50, 320  # a fifth of the sample says when to stop

Cosines = Float[Tensor, "query layer example"]


def _agreement(weights: Float[Tensor, "query layer"], cosines: Cosines) -> Float[Tensor, " query"]:
    mixed = (weights[:, :, None] * cosines / _TEMPERATURE).sum(dim=1).softmax(dim=-1)
    return (mixed[:, None] * (cosines / _TEMPERATURE).softmax(dim=-1)).sum(dim=(1, 2))


def layer_weights(training: Cosines, validation: Cosines) -> Float[Tensor, "query layer"]:
    """Each query has its own, from the step that does best on validation."""
    logits = torch.zeros(training.shape[:2], dtype=training.dtype, requires_grad=True)
    optimiser, steps = torch.optim.Adam([logits], lr=_RATE), []
    for _ in range(_STEPS):
        weights = logits.softmax(dim=1)
        steps.append(weights.detach())
        optimiser.zero_grad()
        (-_agreement(weights, training).sum()).backward()
        optimiser.step()
    best = torch.stack([_agreement(weights, validation) for weights in steps]).argmax(dim=0)
    return torch.stack(steps)[best, torch.arange(len(best))]


class MLSM(TopK):
    def __init__(self, pool: Pool, stages: Stages, encoder: Encoder, *, truncate: bool = False) -> None:
        self.encoder, self.truncate = encoder, truncate
        self.check(pool)
        with stages.stage("Choosing layers"):
            self.layers = choose_layers(encoder, pool, Settings()).layers
        super().__init__(pool, stages, encoder, truncate=truncate)
        self._sample = self.vectors[pool.distinct("input")[0][:_SAMPLE]]

    def embed(self, examples: Sequence[Example]) -> np.ndarray:
        return self.encoder.texts([example.input for example in examples], self.layers)

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterable[Ranking]:
        placed, held = self.placed(queries), len(self._sample) // 5
        with torch.inference_mode(False), torch.enable_grad():
            cosines = torch.einsum("qlw,elw->qle", torch.tensor(placed).double(), torch.tensor(self._sample).double())
            weights = layer_weights(cosines[..., held:], cosines[..., :held]).float().numpy()
        mixed = (weights[..., None] * placed).reshape(len(placed), -1)
        return nearest(self.pool, self.vectors.reshape(len(self), -1), mixed, k, barred)
