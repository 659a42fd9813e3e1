"""Every method by its name, and `fit_method`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from interv.engine.engine import Engine
from interv.engine.features import ImageStore
from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.interventions.base import Intervention
from interv.methods import function_vector, i2cl, icr, icv, live, m2iv, mimic, mtv, task_vector, tuned
from interv.methods.lab import Lab
from interv.progress import Stages
from interv.tasks.example import Example
from interv.tasks.splits import Splits
from interv.tasks.task import Task
from interv.theory.episode import Episode, plan_episode
from interv.theory.settings import Settings


@dataclass(frozen=True)
class Method:
    family: str
    fit: Callable[..., Intervention] = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict)

    @torch.inference_mode(False)
    def run(self, lab: Lab) -> Intervention:
        return lab.signed(self.fit(lab, **self.options))


METHODS = {
    "task_vector": Method("local_static", task_vector.fit),
    "function_vector": Method("local_static", function_vector.fit),
    "icv": Method("multi_static", icv.fit),
    "mtv": Method("multi_static", mtv.fit),
    "i2cl": Method("multi_static", i2cl.fit),
    "live": Method("multi_static", live.fit),
    "m2iv": Method("multi_static", m2iv.fit),
    "mimic": Method("multi_conditional", mimic.fit),
    "icr": Method("routing", icr.fit),
}
OURS = {"tuned": Method("multi_static", tuned.fit)}

Wanted = Iterable[str] | Mapping[str, Mapping[str, Any]]


def chosen_methods(wanted: Wanted | None) -> dict[str, Method]:
    """By default all of them. Raises on a name or an option that is unknown, or a value of the wrong kind."""
    if isinstance(wanted, str):
        raise IntervError(f"methods is a list, such as [{wanted!r}].")
    every = METHODS | OURS
    names = every if wanted is None else wanted
    found = {}
    for name in names:
        if name not in every:
            raise IntervError(f"Unknown method {name!r}. Use one of: {', '.join(every)}.")
        _, *known = inspect.signature(every[name].fit).parameters.values()
        defaults = {each.name: each.default for each in known}
        options = dict(wanted[name] or {}) if isinstance(wanted, Mapping) else {}
        for option, value in options.items():
            if option not in defaults:
                raise IntervError(f"{name} has no option {option!r}. It has: {', '.join(defaults)}.")
            kind = type(defaults[option])
            if not isinstance(value, (int, float) if kind is float else kind) or (kind is int and value < 1):
                raise IntervError(f"{name}'s {option} is a value such as {defaults[option]!r}; got {value!r}.")
        found[name] = replace(every[name], options=options)
    return found


def plan(model: nn.Module, processor: Any, task: Iterable[Example] | Splits, settings: Settings) -> Episode:
    examples = task if isinstance(task, Task | Splits) else Task(task)
    return plan_episode(Anatomy(model).model.config, processor, examples, settings)


def open_lab(
    model: nn.Module, episode: Episode, stages: Stages, *, original: bool = False, images: ImageStore | None = None
) -> Lab:
    engine = Engine(model, episode.prompter, tick=lambda done: stages.advance(done), images=images)
    return Lab(engine, episode, stages, original=original)


def fit_method(
    model: nn.Module,
    processor: Any,
    task: Iterable[Example] | Splits,
    method: str,
    *,
    options: Mapping[str, Any] | None = None,
    original: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Intervention:
    """One method's edit, from the splits that `iv.diagnose` draws with the same `settings`."""
    chosen, stages = chosen_methods({method: options or {}})[method], Stages(shown=progress)
    lab = open_lab(model, plan(model, processor, task, Settings(**settings)), stages, original=original)
    with stages.stage(f"Fitting {method}"):
        return chosen.run(lab)
