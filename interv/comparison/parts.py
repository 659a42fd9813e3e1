"""A comparison's finished parts, each in files named by a hash of all that it depends on."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from interv.errors import IntervError
from interv.files import write_atomically
from interv.hooks.anatomy import Anatomy
from interv.hooks.identity import sample_weights
from interv.interventions.base import Intervention
from interv.interventions.loading import load
from interv.study.keys import CHOOSING, MEASURING, contents, digest, software
from interv.theory.episode import Episode
from interv.theory.results import Cost

SOURCES = (*MEASURING, "theory/calibration.json", "methods", "comparison")


@dataclass(frozen=True)
class Fitted:
    family: str
    predictions: list[str]  # on the test split
    cost: Cost
    intervention: Intervention | None


Part = dict[str, Fitted]


class Parts:
    def __init__(self, folder: Path | None, anatomy: Anatomy, episode: Episode) -> None:
        self.folder, model, splits = folder, anatomy.model, episode.splits
        weights = sample_weights(
            {name: each[:, None] if each.ndim == 1 else each for name, each in model.named_parameters() if each.ndim}
        )
        tokens = episode.prompter.prompts(splits.demos, splits.test[:1])[0].ids.tolist()
        settings = {name: value for name, value in asdict(episode.settings).items() if name not in CHOOSING}
        task = [contents(splits), settings, asdict(episode.prompter.format), tokens]
        self.key = digest(
            [task, weights, model.config.to_json_string(), str(model.dtype), anatomy.device.type, software(SOURCES)]
        )

    def get(self, what: Any, compute: Callable[[], Part]) -> Part:
        """The saved part or, if it is missing or damaged, a new one, which is then saved."""
        if self.folder is None:
            return compute()
        path = self.folder / f"{digest([self.key, what])}.json"
        try:
            return {
                name: Fitted(
                    family, answers, Cost(**cost), load(path.with_suffix(f".{name}.safetensors")) if edited else None
                )
                for name, (family, answers, cost, edited) in json.loads(path.read_bytes()).items()
            }
        except (OSError, ValueError, TypeError, AttributeError, IntervError):
            pass
        part = compute()
        for name, each in part.items():
            if each.intervention is not None:
                each.intervention.save(path.with_suffix(f".{name}.safetensors"))
        rows = {n: [e.family, e.predictions, asdict(e.cost), e.intervention is not None] for n, e in part.items()}
        write_atomically(path, json.dumps(rows).encode())
        return part
