"""Packages that are installed only on request."""

from importlib import import_module
from typing import Any

from interv.errors import IntervError


def optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise IntervError(f"This needs {module} ({error}). Install interv with its [{extra}] extra.") from error
