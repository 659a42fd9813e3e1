"""Fitting the space that an index searches in, and placing examples in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from retrieval.cora import bases
from retrieval.cora.features import Features
from retrieval.cora.moments import Moments, gather
from retrieval.cora.settings import Settings
from retrieval.pool import Pool
from retrieval.vectors import unit

Tick = Callable[[float], None]


@dataclass(frozen=True, eq=False)
class Space:
    mean: Float[np.ndarray, " x"]
    projection: Float[np.ndarray, "x rank"]  # it standardises too
    strength: float | None  # the ridge for each example that the default method chose
    retained_energy: dict[str, float | None] | None

    def place(self, pool: Pool, features: Features, tick: Tick = lambda _: None) -> Float[np.ndarray, "example rank"]:
        """Unit vectors (equations 8 and 13). Examples with the same input and image get the very same one."""
        rows, places = pool.distinct("query")
        vectors, done = np.empty((len(pool), self.projection.shape[1]), dtype=np.float32), 0
        for chunk, part in features.chunks(pool.take(rows)):
            vectors[rows[chunk]] = unit((features.searched(part) - self.mean) @ self.projection)
            tick((done := done + len(part)) / len(rows))
        copies = np.flatnonzero(rows[places] != np.arange(len(pool)))
        vectors[copies] = vectors[rows[places[copies]]]
        return vectors


def measure(pool: Pool, features: Features, settings: Settings, tick: Tick) -> Moments:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        done, conditioned = 0, settings.conditioning or settings.energy
        if conditioned:
            features.pin_repeats(pool)
        for _, part in features.chunks(pool):
            yield features.searched(part), features.conditions(part) if conditioned else np.empty((len(part), 0))
            tick((done := done + len(part)) / len(pool))

    return gather(chunks())


def fit_space(moments: Moments, features: Features, settings: Settings) -> Space:
    visual, strength, rank = features.visual * features.variant.searched, None, settings.rank
    if not settings.conditioning:
        basis = bases.leading(moments.xx, moments, rank)
    elif settings.method == "paper":
        basis = bases.leading(bases.fitted_gram(moments, settings.ridge, visual), moments, rank)
    else:  # an image that is among the inputs needs no predicting
        basis, strength = bases.predicted(moments, rank, len(moments.cc) - visual * features.variant.conditions)
    energy = None
    if settings.energy:
        gram, random = bases.fitted_gram(moments, settings.ridge, visual), basis[:, :0]
        found = {
            "index": basis,
            "unconditioned": bases.leading(moments.xx, moments, rank),
            "random": bases.completed(random, moments.scale > 0, rank),
        }
        energy = {name: bases.retained_energy(gram, each) for name, each in found.items()}
    return Space(moments.mean, basis * moments.scale[:, None], strength, energy)
