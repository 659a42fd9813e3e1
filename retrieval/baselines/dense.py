"""Retrievers that rank by the cosine of an embedding."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from interv.engine.kernels import fast_linear
from interv.engine.loading import explained
from interv.extras import optional
from interv.progress import Stages
from interv.tasks.example import Example
from retrieval.encoder import Encoder, check_lengths
from retrieval.pool import Pool
from retrieval.retriever import Ranking, Retriever, whole
from retrieval.vectors import dots, nearest, unit

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_AT_ONCE = 512


class Dense(Retriever):
    part = "input"  # of an example, that is embedded

    def __init__(self, pool: Pool, stages: Stages) -> None:
        self.pool = pool
        self.check(pool)
        with stages.stage(f"Encoding {len(pool):,} examples"):
            self.vectors = self.placed(pool, stages)

    @abstractmethod
    def embed(self, examples: Sequence[Example]) -> np.ndarray: ...

    def scaled(self, embeddings: np.ndarray) -> np.ndarray:
        return unit(embeddings)

    def placed(self, pool: Pool, stages: Stages | None = None) -> np.ndarray:
        rows, places = pool.distinct(self.part)
        distinct, parts = pool.take(rows), []
        order = np.argsort([len(each.input) * (self.part == "input") for each in distinct.examples], kind="stable")
        for start in range(0, len(order), _AT_ONCE):
            parts.append(self.scaled(self.embed(distinct.take(order[start : start + _AT_ONCE]).examples)))
            if stages:
                stages.advance(start / len(order))
        return np.concatenate(parts)[order.argsort()[places]]

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterable[Ranking]:
        return nearest(self.pool, self.vectors, self.placed(queries), k, barred)


class TopK(Dense):
    """By the encoder's last layer, averaged over the tokens."""

    def __init__(self, pool: Pool, stages: Stages, encoder: Encoder, *, truncate: bool = False) -> None:
        self.encoder, self.truncate = encoder, truncate
        super().__init__(pool, stages)

    def check(self, queries: Pool) -> None:
        queries.require("input", "a text retriever")
        if not self.truncate:
            check_lengths(self.encoder.tokenizer, self.encoder.window, queries.examples, "input")

    def embed(self, examples: Sequence[Example]) -> np.ndarray:
        return self.encoder.texts([example.input for example in examples], [self.encoder.depth - 1])[:, 0]


class Sentences(Dense):
    """By a sentence-transformers model. `prompt` goes in front of queries, for models that expect an instruction."""

    def __init__(
        self, pool: Pool, stages: Stages, *, embedder: Any = EMBEDDER, prompt: str = "", truncate: bool = False
    ) -> None:
        if not hasattr(embedder, "encode") or isinstance(embedder, str):
            load = optional("sentence_transformers", "sbert").SentenceTransformer
            with explained(embedder):
                embedder = load(str(embedder), trust_remote_code=False, model_kwargs={"use_safetensors": True})
        self.embedder, self.prompt, self.truncate = embedder, "", truncate
        super().__init__(pool, stages)
        self.prompt = prompt

    def check(self, queries: Pool) -> None:
        queries.require("input", "a text retriever")
        if not self.truncate:
            prompted = [replace(example, input=self.prompt + example.input) for example in queries.examples]
            check_lengths(self.embedder.tokenizer, self.embedder.max_seq_length, prompted, "input")

    def embed(self, examples: Sequence[Example]) -> np.ndarray:
        texts = [example.input for example in examples]
        with fast_linear(self.embedder.device):
            return np.asarray(self.embedder.encode(texts, prompt=self.prompt or None, show_progress_bar=False), float)


class Images(Dense):
    """RICES (Alayrac et al., 2022)."""

    part = "image"

    def __init__(self, pool: Pool, stages: Stages, encoder: Encoder) -> None:
        self.encoder = encoder
        super().__init__(pool, stages)

    def check(self, queries: Pool) -> None:
        self.encoder.check_images(queries, "an image retriever")

    def embed(self, examples: Sequence[Example]) -> np.ndarray:
        return self.encoder.images(examples)


class MMICES(Retriever):
    """Of the examples with the nearest images, those with the nearest text (Chen et al., 2025)."""

    def __init__(
        self,
        pool: Pool,
        stages: Stages,
        encoder: Encoder,
        *,
        embedder: Any = EMBEDDER,
        candidates: int = 200,
        truncate: bool = False,
    ) -> None:
        self.pool, self.candidates = pool, whole("candidates", candidates)
        encoder.check_images(pool, "MMICES")
        self.texts = Sentences(pool, stages, embedder=embedder, truncate=truncate)
        self.images = Images(pool, stages, encoder)

    def check(self, queries: Pool) -> None:
        self.images.check(queries)
        self.texts.check(queries)

    def rank(self, queries: Pool, k: int, barred: list[np.ndarray]) -> Iterator[Ranking]:
        shortlists = self.images.rank(queries, max(k, self.candidates), barred)
        for (rows, _), query in zip(shortlists, self.texts.placed(queries), strict=True):
            scores = dots(self.texts.vectors[rows], query)
            order = np.argsort(-scores, kind="stable")[:k]  # equal texts stay in the order of their images
            yield rows[order], scores[order]
