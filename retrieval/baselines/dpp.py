"""DPP-BERT (Ye et al., 2023): a set that is near the query and unlike itself."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from interv.progress import Stages
from retrieval.baselines.dense import TopK
from retrieval.encoder import Encoder
from retrieval.pool import Pool
from retrieval.retriever import Ranking, whole

_NOTHING_NEW = 1e-6  # of an example's own gain


def greedy_map(kernel: Float[np.ndarray, "item item"], k: int) -> list[int]:
    """Each pick raises the determinant most. Once none can, the earliest of the rest follow."""
    residual, picks = kernel.copy(), list[int]()
    while len(picks) < k:
        gains = np.where(residual.diagonal() > _NOTHING_NEW * kernel.diagonal(), residual.diagonal(), 0)
        if not gains.any():
            break
        picks.append(pick := int(gains.argmax()))
        residual -= np.outer(residual[pick], residual[pick] / gains[pick])
    return [*picks, *(item for item in range(len(kernel)) if item not in picks)][:k]


class DPP(TopK):
    temperature = 0.05

    def __init__(
        self, pool: Pool, stages: Stages, encoder: Encoder, *, candidates: int = 100, truncate: bool = False
    ) -> None:
        self.candidates = whole("candidates", candidates)
        super().__init__(pool, stages, encoder, truncate=truncate)

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterator[Ranking]:
        for rows, cosines in super().rank(queries, max(k, self.candidates), barred):
            relevance = np.exp((cosines - cosines.max(initial=-1)) / (4 * self.temperature))
            vectors = self.vectors[rows].astype(float)
            picks = sorted(greedy_map(np.outer(relevance, relevance) * (1 + vectors @ vectors.T) / 2, k))
            yield rows[picks], cosines[picks]
