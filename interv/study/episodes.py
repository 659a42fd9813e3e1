"""The saved episodes of a study's folder, each in a file named by its key."""

import json
from pathlib import Path
from typing import Any

from interv.files import write_atomically
from interv.report.document import as_document
from interv.study.keys import CHOOSING
from interv.theory.results import Diagnosis

FORMAT_VERSION = 1
_CHOSEN = ("verdict", "recommendation", "selection")  # these follow from the rest, a target and a calibration
_OF_THE_PICK = ("edit_alone", "follow_up_alone")


class Episodes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: str) -> Path:
        return self.folder / "episodes" / f"{key}.json"

    def traces(self, key: str) -> Path:
        return self.folder / "traces" / f"{key}.safetensors"

    def write(self, key: str, diagnosis: Diagnosis) -> None:
        measured = {name: value for name, value in as_document(diagnosis).items() if name not in _CHOSEN}
        for part, names in (("settings", CHOOSING), ("controls", _OF_THE_PICK), ("predictions", _OF_THE_PICK)):
            measured[part] = {name: value for name, value in measured[part].items() if name not in names}
        document = measured | {"format_version": FORMAT_VERSION, "key": key}
        write_atomically(self.path(key), json.dumps(document, ensure_ascii=False).encode())

    def read(self, key: str) -> dict[str, Any] | None:
        """None if it is missing or damaged, so that it is run again."""
        try:
            document = json.loads(self.path(key).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return document if isinstance(document, dict) and document.get("key") == key else None
