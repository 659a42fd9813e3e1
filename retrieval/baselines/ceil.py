"""CEIL (Ye et al., 2023): after EPR, a query encoder learns to rank whole sets of demonstrations."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from interv.engine.engine import Engine
from interv.progress import Stages
from retrieval.baselines import epr
from retrieval.baselines.dpp import DPP
from retrieval.baselines.feedback import answer_losses, open_judge
from retrieval.baselines.tuning import Tuning
from retrieval.encoder import Encoder
from retrieval.pool import Pool
from retrieval.retriever import whole
from retrieval.vectors import nearest

_JITTER = 1e-6  # keeps the determinant of a set with near copies above 0


def log_determinants(
    queries: Float[Tensor, "anchor width"], sets: Float[Tensor, "anchor set demo width"], temperature: float
) -> Float[Tensor, "anchor set"]:
    """Of each set's kernel, up to a constant for each anchor. The vectors have unit length."""
    relevance = (1 + torch.einsum("aw,asdw->asd", queries, sets)) / 2
    likeness = (1 + sets.double() @ sets.double().mT) / 2 + _JITTER * torch.eye(sets.shape[2], device=sets.device)
    return relevance.sum(dim=2) / temperature + likeness.logdet().to(relevance)


def ranking_loss(scores: Float[Tensor, "anchor set"]) -> Tensor:
    """The sets come best first, and each should lead a later one by their distance in the ranking."""
    low, high = (each[:, None] for each in scores.detach().aminmax(dim=1))
    scaled, count = (scores - low) / (high - low).clamp(min=1e-6), scores.shape[1]
    return sum((gap / count - scaled[:, :-gap] + scaled[:, gap:]).relu().mean() for gap in range(1, count))  # type: ignore[return-value]


class CEIL(DPP):
    temperature = 0.1

    @torch.inference_mode(False)
    def __init__(
        self,
        pool: Pool,
        stages: Stages,
        encoder: Encoder,
        *,
        model: Any = None,
        template: str | None = None,
        anchors: int = 44_000,
        candidates: int = 50,
        epochs: int = 120,
        subsets: int = 50,
        size: int = 16,
        set_epochs: int = 30,
        rate: float = 1e-5,
        batch: int = 64,
        seed: int = 0,
        truncate: bool = False,
    ) -> None:
        self.encoder, self.truncate = encoder, truncate
        first, second = (Tuning(count, rate, batch, seed) for count in (epochs, set_epochs))
        sizes = epr.checked_sizes(anchors, candidates)
        shape = whole("subsets", subsets, least=2), whole("size", size)
        self.check(pool)
        judge, distinct = open_judge(model, template), epr.distinct_examples(pool)
        super().__init__(pool, stages, epr.trained(distinct, encoder, judge, first, stages, **sizes), truncate=truncate)
        if len(distinct) > size + 1:  # or all sets would be the same
            self._tune_queries(distinct, np.arange(min(anchors, len(distinct))), shape, judge, second, stages)

    def _tune_queries(
        self, pool: Pool, rows: np.ndarray, shape: tuple[int, int], judge: Engine, tuning: Tuning, stages: Stages
    ) -> None:
        """The pool's vectors are already placed, so from here on the encoder serves the queries alone."""
        vectors, (subsets, size), random = self.placed(pool), shape, np.random.default_rng(tuning.seed)

        def sets(near: np.ndarray) -> list[np.ndarray]:
            return [near[:size], *(near[np.sort(random.permutation(len(near))[:size])] for _ in range(subsets - 1))]

        shortlists = nearest(pool, vectors, vectors[rows], max(self.candidates, 2 * size), list(rows[:, None]))
        drawn = np.array([sets(near) for near, _ in shortlists])
        order = answer_losses(judge, pool.examples, rows, drawn, stages).argsort(axis=1)
        ranked = np.take_along_axis(drawn, order[:, :, None], axis=1)

        def loss(batch: np.ndarray) -> Tensor:
            queries = normalize(self.encoder.with_gradients([pool.examples[row].input for row in batch]))
            members = torch.from_numpy(vectors[ranked[batch]]).to(queries)
            return ranking_loss(log_determinants(queries, members, self.temperature))

        tuning.run(self.encoder, rows, loss, stages)
