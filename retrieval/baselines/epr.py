"""EPR (Rubin et al., 2022), as Ye et al. (2023) train it: one encoder learns which single demonstrations help."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from interv.engine.engine import Engine
from interv.progress import Stages
from retrieval.baselines.dense import TopK
from retrieval.baselines.feedback import answer_losses, open_judge
from retrieval.baselines.plain import bm25
from retrieval.baselines.tuning import Tuning
from retrieval.encoder import Encoder
from retrieval.pool import Pool
from retrieval.retriever import Ranking, whole
from retrieval.vectors import nearest, unit

_ENDS = 5  # of an anchor's ranked candidates, that positives and negatives are drawn from


def contrastive(anchors: Float[Tensor, "anchor width"], candidates: Float[Tensor, "candidate width"]) -> Tensor:
    """Anchor i's positive is candidate i, and all the others are its negatives."""
    return cross_entropy(anchors @ candidates.T, torch.arange(len(anchors), device=anchors.device))


def distinct_examples(pool: Pool) -> Pool:
    """One for each input, in an order that only content decides."""
    ordered = pool.take(pool.by_length())
    return ordered.take(ordered.distinct("input")[0])


def checked_sizes(anchors: int, candidates: int) -> dict[str, int]:
    return {"anchors": whole("anchors", anchors), "candidates": whole("candidates", candidates, least=2)}


def trained(
    pool: Pool, encoder: Encoder, judge: Engine, tuning: Tuning, stages: Stages, *, anchors: int, candidates: int
) -> Encoder:
    """A copy of the encoder. The pool's inputs are distinct."""
    student, random, inputs = encoder.trainable_copy(), np.random.default_rng(tuning.seed), pool.examples
    if (count := min(candidates, len(pool) - 1)) < 2:
        return student
    rows, outputs = np.arange(min(anchors, len(pool))), bm25(each.output for each in inputs)

    def alike(row: int) -> np.ndarray:
        scores = outputs(inputs[row].output)
        scores[row] = -np.inf
        return np.lexsort((random.random(len(scores)), -scores))[:count]  # equal labels are drawn at random

    found = np.stack(list(map(alike, rows.tolist())))
    losses = answer_losses(judge, inputs, rows, found[:, :, None], stages)
    ranked, ends = np.take_along_axis(found, losses.argsort(axis=1), axis=1), min(_ENDS, count // 2)

    def loss(batch: np.ndarray) -> Tensor:
        best, worst = random.integers(ends, size=(2, len(batch)))
        with torch.no_grad():
            others = student.with_gradients(
                [inputs[r].input for r in (*ranked[batch, best], *ranked[batch, -1 - worst])]
            )
        return contrastive(student.with_gradients([inputs[row].input for row in batch]), others)

    tuning.run(student, rows, loss, stages)
    return student


class EPR(TopK):
    """By the dot product, scaled so that no score passes 1."""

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
        rate: float = 1e-5,
        batch: int = 64,
        seed: int = 0,
        truncate: bool = False,
    ) -> None:
        self.encoder, self.truncate, tuning = encoder, truncate, Tuning(epochs, rate, batch, seed)
        sizes = checked_sizes(anchors, candidates)
        self.check(pool)
        student = trained(distinct_examples(pool), encoder, open_judge(model, template), tuning, stages, **sizes)
        super().__init__(pool, stages, student, truncate=truncate)
        self.vectors /= np.linalg.norm(self.vectors, axis=1).max()

    def scaled(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterable[Ranking]:
        return nearest(self.pool, self.vectors, unit(self.placed(queries)), k, barred)
