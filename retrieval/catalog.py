"""Every retriever by its name, and `build`."""

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from interv.errors import IntervError
from interv.progress import Stages
from interv.tasks.example import Example
from retrieval.baselines.ceil import CEIL
from retrieval.baselines.dense import MMICES, Images, Sentences, TopK
from retrieval.baselines.dpp import DPP
from retrieval.baselines.epr import EPR
from retrieval.baselines.mlsm import MLSM
from retrieval.baselines.plain import BM25, Random
from retrieval.baselines.ttf import TTF
from retrieval.cora.index import CoRA
from retrieval.cora.settings import Settings, read_value
from retrieval.encoder import Encoder, as_encoder, default_encoder
from retrieval.pool import Pool
from retrieval.retriever import Retriever

CORA = "cora"
BASELINES: dict[str, Callable[..., Retriever]] = {
    "random": Random,
    "bm25": BM25,
    "bert": TopK,
    "sbert": Sentences,
    "dpp": DPP,
    "mlsm": MLSM,
    "rices-image": Images,
    "rices-text": Sentences,
    "mmices": MMICES,
    "epr": EPR,
    "ceil": CEIL,
    "ttf": TTF,
}


@dataclass(frozen=True)
class Plan:
    """A retriever and its options, checked before anything is loaded."""

    name: str
    options: dict[str, Any]

    def __post_init__(self) -> None:
        if self.name not in (CORA, *BASELINES):
            raise IntervError(f"Unknown retriever {self.name!r}. Use one of: {', '.join([CORA, *BASELINES])}.")
        if unknown := [option for option in self.options if option not in self.known]:
            raise IntervError(f"{self.name} has no option {unknown[0]!r}. It has: {', '.join(self.known) or 'none'}.")
        Settings(truncate=self.options.get("truncate", False))
        if self.name == CORA:
            Settings(**{name: value for name, value in self.options.items() if name != "encoder"})

    @classmethod
    def parse(cls, text: str) -> "Plan":
        """From text such as "cora:method=paper:layers=2,5,9"."""
        name, *pairs = text.split(":")
        if bad := [pair for pair in pairs if "=" not in pair]:
            raise IntervError(f"{bad[0]!r} in {text!r} needs a value, as in cora:method=paper.")
        return cls(name, {key.replace("-", "_"): read_value(v) for key, v in (pair.split("=", 1) for pair in pairs)})

    @property
    def _parameters(self) -> list[str]:
        if self.name == CORA:
            return ["encoder", *Settings.__dataclass_fields__]
        return list(inspect.signature(BASELINES[self.name]).parameters)

    @property
    def known(self) -> list[str]:
        return [name for name in self._parameters if name not in ("pool", "stages")]

    def build(self, pool: Pool, stages: Stages, load: Callable[[Any], Encoder] = as_encoder) -> Retriever:
        options = dict(self.options)
        if "encoder" in self._parameters:
            sees = pool.has_images if self.name == CORA else self.name in ("rices-image", "mmices")
            options["encoder"] = load(options.get("encoder") or default_encoder(images=sees))
        if self.name == CORA:
            return CoRA.build(pool, options.pop("encoder"), Settings(**options), stages)
        return BASELINES[self.name](pool, *[stages] * ("stages" in self._parameters), **options)


def build(
    pool: Iterable[Example],
    retriever: str = CORA,
    *,
    encoder: Encoder | str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """The retriever of this name, fitted to the pool. docs/retrieval.md lists the names and their options.

    Args:
        encoder: by default BERT, or SigLIP where images are read.
    """
    plan = Plan(retriever, options | ({} if encoder is None else {"encoder": encoder}))
    return plan.build(Pool.labelled(pool), Stages(shown=progress))
