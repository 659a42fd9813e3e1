"""Pick each query's demonstrations from a pool of labelled examples, without gradients.

Names are imported when first used, so that the command starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_MODULES = {
    "build": "catalog",
    "Encoder": "encoder",
    "Hit": "retriever",
    "Hits": "retriever",
    "Retriever": "retriever",
    "CoRA": "cora.index",
    "Comparison": "evaluation.comparison",
    "compare": "evaluation.running",
    "PRESETS": "evaluation.presets",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from retrieval.catalog import build as build
    from retrieval.cora.index import CoRA as CoRA
    from retrieval.encoder import Encoder as Encoder
    from retrieval.evaluation.comparison import Comparison as Comparison
    from retrieval.evaluation.presets import PRESETS as PRESETS
    from retrieval.evaluation.running import compare as compare
    from retrieval.retriever import Hit as Hit
    from retrieval.retriever import Hits as Hits
    from retrieval.retriever import Retriever as Retriever


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'retrieval' has no attribute {name!r}")
    return getattr(import_module(f"retrieval.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
