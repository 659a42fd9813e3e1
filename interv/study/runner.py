"""Planning a study's episodes, and running those that are not saved yet."""

import gc
import os
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch

from interv.engine.features import ImageStore
from interv.engine.loading import load_processor, load_weights, placement, require_weights
from interv.errors import IntervError
from interv.progress import Stages
from interv.study.config import Cell, Config, located
from interv.study.episodes import Episodes
from interv.study.keys import episode_key, revision, software
from interv.study.observation import Observation
from interv.tasks.splits import Splits
from interv.tasks.task import Task
from interv.theory.diagnose import run_episode
from interv.theory.episode import Episode, plan_episode
from interv.theory.rule import Calibration
from interv.theory.run import Run


@dataclass(frozen=True)
class Share:
    """This process's place among those that torchrun started."""

    rank: int
    processes: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> "Share":
        defaults = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}
        return cls(*(int(os.environ.get(name, default)) for name, default in defaults.items()))

    def of(self, cells: list[Cell]) -> list[Cell]:
        """Dealt from the whole study and not from what is left, so that processes agree without talking.

        A controlled seed has the same pictures at every α, so its episodes stay together if there are seeds enough.
        """
        groups = [list(each) for _, each in groupby(cells, lambda cell: (cell.model, cell.task, cell.settings.seed))]
        if len(groups) < self.processes:
            return cells[self.rank :: self.processes]
        return [cell for group in groups[self.rank :: self.processes] for cell in group]


class Runner:
    def __init__(self, config: Config, episodes: Episodes, calibration: Calibration, stages: Stages) -> None:
        self.config, self.episodes, self.stages, self.share = config, episodes, stages, Share.from_environment()
        device, self.dtype = placement(config.device, config.dtype)
        if device.type == "cuda" and config.device in (None, "cuda"):
            device = torch.device("cuda", self.share.local_rank % torch.cuda.device_count())
        self.device, self.calibration = device, calibration
        self.processor, self.revision = cache(self._processor), cache(revision)
        self.keys: dict[str, str] = {}  # by a cell's name

    def _processor(self, model: str) -> tuple[Any, Any]:
        require_weights(model, self.revision(model))
        return load_processor(model, self.revision(model))

    def episode(self, cell: Cell, splits: Splits) -> Episode:
        """A file's options are all its outputs, and not only those that were drawn."""
        task = cell.source if isinstance(cell.source, Task) else splits
        return plan_episode(*self.processor(cell.model), task, cell.settings)

    def saved(self, cell: Cell) -> bool:
        key = self.keys[str(cell)]
        return self.episodes.read(key) is not None and (not self.config.traces or self.episodes.traces(key).exists())

    def observation(self, cell: Cell) -> Observation:
        episode = self.episodes.read(self.keys[str(cell)])
        assert episode is not None
        return Observation.of(episode, model=cell.model, task=cell.task, alpha=cell.alpha)

    def provenance(self) -> dict[str, Any]:
        revisions = {cell.model: self.revision(cell.model) for cell in self.config.cells}
        place = {"device": self.device.type, "dtype": str(self.dtype)}
        return {"revisions": revisions, **place, "software": software(), "configuration": self.config.table}

    def plan(self) -> None:
        """Find every episode's key, and raise if one could not be run. No weights are loaded."""
        firsts: dict[str, Cell] = {}
        with self.stages.stage(f"Checking {len(self.config.cells)} episodes"):
            for done, cell in enumerate(self.config.cells):
                with located(cell):
                    splits = cell.splits()
                    place = {
                        "revision": self.revision(cell.model),
                        "device": self.device.type,
                        "dtype": str(self.dtype),
                    }
                    key = self.keys[str(cell)] = episode_key(cell, splits, **place)
                    if (first := firsts.setdefault(key, cell)) is not cell:
                        raise IntervError(f"It is the same episode as {first}, and would count twice. Remove one.")
                    if not self.saved(cell):
                        self.episode(cell, splits)
                self.stages.advance(done / len(self.config.cells))

    def run(self) -> None:
        pending = [cell for cell in self.share.of(self.config.cells) if not self.saved(cell)]
        self.stages.say(f"{len(pending)} to run" + f" in process {self.share.rank}" * (self.share.processes > 1))
        for name, cells in groupby(enumerate(pending, start=1), lambda each: each[1].model):
            config, place = self.processor(name)[0], str(self.device)
            model = load_weights(name, config, device=place, dtype=self.config.dtype, revision=self.revision(name))
            images: dict[tuple[int | None, bool], ImageStore] = defaultdict(ImageStore)
            for number, cell in cells:
                start, key = time.perf_counter(), self.keys[str(cell)]
                with located(cell):
                    episode = self.episode(cell, cell.splits())
                    run = Run(
                        model, episode, Stages(shown=False), images[cell.settings.image_size, cell.settings.tiling]
                    )
                    diagnosis = run_episode(run, self.calibration)
                if self.config.traces:
                    run.traces.save(self.episodes.traces(key))
                self.episodes.write(key, diagnosis)
                self.stages.say(f"{number}/{len(pending)} {cell}: {time.perf_counter() - start:.0f} s")
                del run
                gc.collect()  # a run refers to itself, and holds gigabytes
            del model
