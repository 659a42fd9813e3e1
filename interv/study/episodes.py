"""The saved episodes of a study's folder, each in a file named by its key."""

import json
from pathlib import Path
from typing import Any

from interv.files import write_atomically
from interv.report.document import as_document
from interv.theory.results import Diagnosis

FORMAT_VERSION = 1
_CHOSEN = ("verdict", "recommendation", "selection")  # these follow from the rest, a target and a calibration


class Episodes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: str) -> Path:
        return self.folder / "episodes" / f"{key}.json"

    def traces(self, key: str) -> Path:
        return self.folder / "traces" / f"{key}.safetensors"

    def write(self, key: str, diagnosis: Diagnosis) -> None:
        measured = {name: value for name, value in as_document(diagnosis).items() if name not in _CHOSEN}
        document = measured | {"format_version": FORMAT_VERSION, "key": key}
        write_atomically(self.path(key), json.dumps(document, ensure_ascii=False).encode())

    def read(self, key: str) -> dict[str, Any] | None:
        """None if it is missing or damaged, so that it is run again."""
        try:
            document = json.loads(self.path(key).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return document if isinstance(document, dict) and document.get("key") == key else None
