"""A CoRA index: built once, then searched, extended and saved."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from interv.errors import IntervError
from interv.extras import optional
from interv.progress import Stages
from interv.tasks.example import Example
from retrieval.cora import storage
from retrieval.cora.features import Features, as_seen
from retrieval.cora.layers import Choice, choose_layers
from retrieval.cora.settings import TEXT_ONLY, VARIANTS, Settings, Variant
from retrieval.cora.space import Space, fit_space, measure
from retrieval.encoder import Encoder, EncoderIdentity, as_encoder, check_lengths, default_encoder
from retrieval.pool import Pool
from retrieval.retriever import Ranking, Retriever
from retrieval.vectors import approximately_nearest, nearest

_LINKS = 32  # of each example in the FAISS graph


@dataclass(eq=False, repr=False)
class CoRA(Retriever):
    """An index of a pool, from `CoRA.fit` or `CoRA.load`."""

    pool: Pool
    vectors: np.ndarray  # [example, rank], of unit length
    encoder: Encoder
    settings: Settings
    choice: Choice
    space: Space
    identity: EncoderIdentity
    approximate: bool
    _stored_graph: np.ndarray | None = None
    _seen: dict[Path, Path] = field(default_factory=dict)  # by folder, the files that it last read or wrote there

    @classmethod
    def fit(
        cls,
        pool: Iterable[Example],
        encoder: Encoder | str | os.PathLike[str] | None = None,
        *,
        progress: bool = True,
        **options: Any,
    ) -> "CoRA":
        """With images it is CoRA-M. The encoder is by default BERT, or SigLIP. docs/retrieval.md lists the options."""
        settings, examples = Settings(**options), Pool.labelled(pool)
        loaded = as_encoder(encoder or default_encoder(images=examples.has_images))
        return cls.build(examples, loaded, settings, Stages(shown=progress))

    @classmethod
    def build(cls, pool: Pool, encoder: Encoder, settings: Settings, stages: Stages) -> "CoRA":
        settings = replace(settings, variant=settings.variant or ("full" if pool.has_images else TEXT_ONLY))
        variant = VARIANTS[str(settings.variant)]
        _check(pool, encoder, settings, images=variant.searched or variant.conditions)
        if not settings.truncate:
            check_lengths(encoder.tokenizer, encoder.window, pool.examples, "output")
        if settings.approximate:
            optional("faiss", "faiss")
        seen, features = as_seen(pool, variant), Features(encoder, variant, spill=settings.spill, chunk=settings.chunk)
        with stages.stage("Choosing layers"):
            choice = choose_layers(encoder, seen, settings, features.texts)
            features.layers = choice.layers
        with stages.stage(f"Encoding {len(pool):,} examples"):
            moments = measure(seen, features, settings, stages.advance)
        with stages.stage("Fitting the space"):
            space = fit_space(moments, features, settings)
            del moments
        with stages.stage("Placing the examples"):
            vectors = space.place(seen, features, stages.advance)
        return cls(pool, vectors, encoder, settings, choice, space, encoder.identity(), settings.approximate)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        encoder: Encoder | str | os.PathLike[str] | None = None,
        *,
        truncate: bool = False,
        device: str | None = None,
        dtype: str | None = None,
    ) -> "CoRA":
        """A saved index, mapped into memory. It accepts only the encoder that it names, and by default loads that."""
        fields, arrays, pool, data = storage.read(Path(folder))
        try:
            settings, identity = Settings(**fields["settings"]), EncoderIdentity(**fields["encoder"])
            space = Space(arrays["mean"], arrays["projection"], fields["strength"], fields["retained_energy"])
            vectors, choice = arrays["vectors"], Choice(**fields["choice"])
        except (KeyError, TypeError) as error:
            raise storage.damaged(Path(folder), error) from error
        if not (encoder := encoder or identity.name):
            raise IntervError(f"The index in {folder} does not name its encoder. Pass the one that built it.")
        loaded = as_encoder(encoder, device=device, dtype=dtype)
        identity.require(loaded.identity())
        graph, settings = arrays.get("graph"), replace(settings, truncate=settings.truncate or truncate)
        return cls(
            pool, vectors, loaded, settings, choice, space, identity, settings.approximate, graph, {data.parent: data}
        )

    @property
    def layers(self) -> list[int]:
        return self.choice.layers

    @property
    def retained_energy(self) -> dict[str, float | None] | None:
        """With `energy=True`: of the index's basis, of one without conditioning, and of a random one."""
        return self.space.retained_energy

    @property
    def _variant(self) -> Variant:
        return VARIANTS[str(self.settings.variant)]

    def _placed(self, pool: Pool, stages: Stages | None = None) -> np.ndarray:
        features = Features(self.encoder, self._variant, spill=False, chunk=self.settings.chunk)
        features.layers = self.layers
        return self.space.place(pool, features, *([stages.advance] if stages else []))

    def check(self, queries: Pool) -> None:
        _check(queries, self.encoder, self.settings, images=self._variant.searched)

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterable[Ranking]:
        search = self.pool, self.vectors, self._placed(queries), k, barred
        return approximately_nearest(*search, self._graph) if self._walks_graph else nearest(*search)

    @property
    def _walks_graph(self) -> bool:
        return self.approximate and self.vectors.size > 0

    @cached_property
    def _graph(self) -> Any:
        faiss = optional("faiss", "faiss")
        if self._stored_graph is None:
            graph = faiss.IndexHNSWFlat(self.vectors.shape[1], _LINKS, faiss.METRIC_INNER_PRODUCT)
        else:
            graph = faiss.deserialize_index(np.asarray(self._stored_graph))
        graph.add(self.vectors[graph.ntotal :])
        return graph

    def add(self, examples: Iterable[Example], *, progress: bool = True) -> None:
        """Place new examples in the space as it was fitted. Only they are encoded, and the old ones keep their ids."""
        new, stages = Pool.labelled(examples), Stages(shown=progress)
        if new.has_images and not self.pool.has_images:
            raise IntervError("These examples have images, and the index's have none. Build an index of their own.")
        self.check(new)
        with stages.stage(f"Encoding {len(new):,} examples"):
            vectors = self._placed(as_seen(new, self._variant), stages)
        for row, key in enumerate(new.keys["query"]):
            if len(old := self.pool.same_query(key)) and not self._variant.shuffled:
                vectors[row] = self.vectors[old[0]]  # or rounding would break their tie
        self.pool, self.vectors = self.pool + new, np.concatenate([self.vectors, vectors])
        if "_graph" in vars(self):
            self._graph.add(vectors)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """With its examples and copies of their images. An index that is there stays until this one is whole."""
        fields = {
            "settings": asdict(replace(self.settings, approximate=self.approximate)),
            "choice": asdict(self.choice),
            "strength": self.space.strength,
            "retained_energy": self.space.retained_energy,
            "encoder": asdict(self.identity),
        }
        arrays = {"vectors": self.vectors, "mean": self.space.mean, "projection": self.space.projection}
        if self._walks_graph:
            arrays["graph"] = optional("faiss", "faiss").serialize_index(self._graph)
        data = storage.write(Path(folder), fields, arrays, self.pool, seen=self._seen)
        self._seen[data.parent] = data

    def plot(self, ax: Any = None) -> Any:
        """The CKA of each pair of layers, with the chosen ones marked. Returns the matplotlib figure."""
        from retrieval.cora.plot import plot_layers  # matplotlib is slow to import

        return plot_layers(self.choice, ax)

    def __repr__(self) -> str:
        images = "" if self.settings.variant == TEXT_ONLY else f"{self.settings.variant} multimodal, "
        return (
            f"CoRA({images}{self.settings.method} method, {len(self):,} examples, "
            f"layers {', '.join(map(str, self.layers))} of {self.identity.name or 'an unnamed encoder'}, "
            f"rank {self.vectors.shape[1]})"
        )


def _check(pool: Pool, encoder: Encoder, settings: Settings, *, images: bool) -> None:
    if images:
        encoder.check_images(pool, "an index of images")
    if not VARIANTS[str(settings.variant)].searched:
        pool.require("input", "an index that is searched by text")
    if not settings.truncate:
        check_lengths(encoder.tokenizer, encoder.window, pool.examples, "input")
