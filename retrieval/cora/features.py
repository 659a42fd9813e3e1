"""The features that CoRA searches by, and those that it conditions on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from retrieval.cora.settings import Variant
from retrieval.encoder import Encoder
from retrieval.memo import Memo
from retrieval.pool import Pool


class Features:
    """Each distinct text and image is encoded once or, without `spill`, once in each chunk that has it."""

    layers: list[int]

    def __init__(self, encoder: Encoder, variant: Variant, *, spill: bool, chunk: int) -> None:
        self.encoder, self.variant, self.spill, self.chunk = encoder, variant, spill, chunk
        self.texts, self.outputs, self.images = Memo(self._texts), Memo(self._outputs), Memo(encoder.images)
        self.visual = 0  # the width of an image's features, once one is seen

    def _texts(self, texts: list[str]) -> np.ndarray:
        return self.encoder.texts(texts, self.layers)

    def _outputs(self, texts: list[str]) -> np.ndarray:
        return self.encoder.texts(texts, self.layers if self.variant.layerwise else [self.encoder.depth - 1])

    def pin_repeats(self, pool: Pool) -> None:
        """Encoded twice, one output would get two vectors, and the fit would take their rounding for a direction."""
        _, rows, counts = np.unique(pool.keys["output"], return_index=True, return_counts=True)
        repeated = rows[counts > 1]
        for start in range(0, len(repeated), self.chunk):
            self._joined(pool.take(repeated[start : start + self.chunk]), self.outputs, "output", image=False)
        self.outputs.pin()

    def chunks(self, pool: Pool) -> Iterator[tuple[np.ndarray, Pool]]:
        order = pool.by_length()
        for start in range(0, len(order), self.chunk):
            if not self.spill:
                for memo in (self.texts, self.outputs, self.images):
                    memo.forget()
            yield order[start : start + self.chunk], pool.take(order[start : start + self.chunk])

    def searched(self, part: Pool) -> np.ndarray:
        return self._joined(part, self.texts, "input", image=self.variant.searched)

    def conditions(self, part: Pool) -> np.ndarray:
        return self._joined(part, self.outputs, "output", image=self.variant.conditions)

    def _joined(self, part: Pool, memo: Memo, name: str, *, image: bool) -> np.ndarray:
        text = memo(part.keys[name].tolist(), [getattr(each, name) for each in part.examples]).reshape(len(part), -1)
        if not image:
            return text
        visual = self.images(part.keys["image"].tolist(), part.examples)
        self.visual = visual.shape[1]
        return np.hstack([text, visual])


def as_seen(pool: Pool, variant: Variant) -> Pool:
    """The pool itself or, for the control, with its images dealt out at random."""
    if not variant.shuffled:
        return pool
    order = pool.by_length()
    others = pool.take(np.random.default_rng(0).permutation(order)[order.argsort()]).examples
    return Pool.of((replace(own, image=other.image) for own, other in zip(pool.examples, others, strict=True)), "pool")
