"""`diagnose`, and the report that it returns."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.progress import Stages
from interv.report import folder
from interv.report.document import as_json
from interv.report.verdict import verdict
from interv.tasks.example import Example
from interv.tasks.splits import Splits
from interv.tasks.task import Task, as_examples
from interv.theory.diagnose import run_episode
from interv.theory.episode import Episode, plan_episode
from interv.theory.results import Diagnosis
from interv.theory.rule import Calibration
from interv.theory.run import Run
from interv.theory.settings import Settings


class Report(Diagnosis):
    """A diagnosis that prints as its verdict and saves as files."""

    def __repr__(self) -> str:
        return verdict(self)

    def to_json(self) -> str:
        return as_json(self)

    def to_html(self) -> str:
        from interv.report.page import as_html  # matplotlib is slow to import

        return as_html(self)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, report.html and, unless it abstains, intervention.safetensors.

        A result that is already there moves to `earlier/1`, `earlier/2` and so on.
        """
        with folder.replacing(directory) as staging:
            (staging / folder.JSON).write_text(self.to_json(), encoding="utf-8")
            (staging / folder.PAGE).write_text(self.to_html(), encoding="utf-8")
            if self.intervention is not None:
                self.intervention.save(staging / folder.INTERVENTION)


def run(model: nn.Module, episode: Episode, calibration: Calibration, *, progress: bool) -> Report:
    return Report(**vars(run_episode(Run(model, episode, Stages(shown=progress)), calibration)))


def diagnose(
    model: nn.Module,
    processor: Any,
    task: Iterable[Example] | Splits,
    *,
    shots: int = Settings.shots,
    seed: int = Settings.seed,
    queries: int = Settings.queries,
    counterfactuals: int = Settings.counterfactuals,
    target: float | str = Settings.target,
    confirm: bool = True,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    protocol: str = Settings.protocol,
    scoring: str | None = None,
    template: str | None = None,
    image_size: int | None = None,
    tiling: bool = False,
    demos: Iterable[Example] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Report:
    """Find the cheapest edit that replaces `shots` demonstrations of the task, or abstain.

    Args:
        task: examples to draw from, or ready splits, which are used whole whatever `shots` and `queries` are.
        queries: the most in each of the four splits.
        target: the share of the demonstrations' gain that an edit must recover on validation, or "best" for the
            most accurate edit whatever its cost.
        confirm: check the rule's pick on validation queries that the search did not see. False takes it as it is.
        calibration: the rule's numbers, or their file, instead of those that ship with interv.
        protocol: "default", or "paper" for the mapping contrast at scale 1 with an MLP predictor.
        scoring: "exact", "loose" (ignores case and punctuation) or "options" (the likeliest of the task's outputs).
        template: text with {input} and {output}, or "chat".
        demos: your own demonstrations, instead of `shots` drawn from the task.
        out: a folder to save the report in.
        progress: show the stages and the verdict on standard error.
    """
    if isinstance(task, str | os.PathLike):
        raise IntervError(f"diagnose takes examples, not a path. Pass iv.Task.from_file({os.fspath(task)!r}).")
    settings = Settings(
        shots=shots,
        seed=seed,
        queries=queries,
        counterfactuals=counterfactuals,
        target=target,
        confirm=confirm,
        protocol=protocol,
        scoring=scoring,
        template=template,
        image_size=image_size,
        tiling=tiling,
    )
    examples = task if isinstance(task, Task | Splits) else Task(task)
    shown = None if demos is None else as_examples(demos, "demos")
    rule = calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
    if out is not None:
        folder.require_writable(out)
    episode = plan_episode(Anatomy(model).model.config, processor, examples, settings, shown)
    report = run(model, episode, rule, progress=progress)
    Stages(shown=progress).say(f"\n{report}")
    if out is not None:
        report.save(out)
    return report
