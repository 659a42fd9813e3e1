"""Atomic writes, and JSON files that carry a format version."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from interv.errors import IntervError


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Leave `path` with its old content or with all of the new, whenever the process stops."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_versioned(path: str | os.PathLike[str], content: str, version: int) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise IntervError(f"{path} cannot be read ({error}). Give a {content} that interv has finished.") from error
    if not isinstance(document, dict) or document.get("content") != f"interv.{content}":
        raise IntervError(f"{path} is not an interv {content}. Give one that interv saved.")
    if (found := document.get("format_version")) != version:
        raise IntervError(f"{path} has format version {found}, and this release reads {version}. Upgrade interv.")
    return document
