"""Trace what demonstrations do inside a model, and replace them with an edit to its activations.

Names are imported when first used, so that the command starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_EXPORTS = {
    "errors": ["IntervError"],
    "hooks.sites": ["Site"],
    "hooks.anatomy": ["sites"],
    "hooks.record": ["Recording", "record"],
    "hooks.intervene": ["intervene"],
    "tasks.controlled.episode": ["ControlledEpisode", "controlled"],
    "tasks.example": ["Example"],
    "tasks.format": ["PromptFormat"],
    "tasks.scenes": ["scenes"],
    "tasks.splits": ["Splits", "split"],
    "tasks.task": ["Task"],
    "interventions.base": ["Intervention"],
    "interventions.static": ["Static"],
    "interventions.conditional": ["Conditional"],
    "interventions.routing": ["Routing"],
    "interventions.loading": ["load"],
    "engine.loading": ["load_model"],
    "engine.trace": ["trace"],
    "engine.traces": ["Traces"],
    "engine.sweep": ["Sweep", "sweep"],
    "engine.predict": ["key_labels", "predict", "prepare"],
    "theory.profile": ["site_diagnostics"],
    "theory.rule": ["Calibration"],
    "report.report": ["Report", "diagnose"],
    "study.study": ["Study", "run_study"],
    "hooks.layouts": ["Tap", "register_layout"],
    "engine.check": ["check"],
    "hooks.nnsight": ["InTrace"],
    "interventions.exchange": [
        "from_layers",
        "from_repeng",
        "from_steering_vector",
        "from_transformer_lens",
        "save_gguf",
        "to_layers",
        "to_repeng",
        "to_steering_vector",
        "to_transformer_lens",
    ],
    "methods.catalog": ["METHODS", "fit_method"],
    "methods.refining": ["refine"],
    "comparison.running": ["compare"],
    "comparison.result": ["Comparison"],
    "library": ["Library"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from interv.comparison.result import Comparison as Comparison
    from interv.comparison.running import compare as compare
    from interv.engine.check import check as check
    from interv.engine.loading import load_model as load_model
    from interv.engine.predict import key_labels as key_labels
    from interv.engine.predict import predict as predict
    from interv.engine.predict import prepare as prepare
    from interv.engine.sweep import Sweep as Sweep
    from interv.engine.sweep import sweep as sweep
    from interv.engine.trace import trace as trace
    from interv.engine.traces import Traces as Traces
    from interv.errors import IntervError as IntervError
    from interv.hooks.anatomy import sites as sites
    from interv.hooks.intervene import intervene as intervene
    from interv.hooks.layouts import Tap as Tap
    from interv.hooks.layouts import register_layout as register_layout
    from interv.hooks.nnsight import InTrace as InTrace
    from interv.hooks.record import Recording as Recording
    from interv.hooks.record import record as record
    from interv.hooks.sites import Site as Site
    from interv.interventions.base import Intervention as Intervention
    from interv.interventions.conditional import Conditional as Conditional
    from interv.interventions.exchange import from_layers as from_layers
    from interv.interventions.exchange import from_repeng as from_repeng
    from interv.interventions.exchange import from_steering_vector as from_steering_vector
    from interv.interventions.exchange import from_transformer_lens as from_transformer_lens
    from interv.interventions.exchange import save_gguf as save_gguf
    from interv.interventions.exchange import to_layers as to_layers
    from interv.interventions.exchange import to_repeng as to_repeng
    from interv.interventions.exchange import to_steering_vector as to_steering_vector
    from interv.interventions.exchange import to_transformer_lens as to_transformer_lens
    from interv.interventions.loading import load as load
    from interv.interventions.routing import Routing as Routing
    from interv.interventions.static import Static as Static
    from interv.library import Library as Library
    from interv.methods.catalog import METHODS as METHODS
    from interv.methods.catalog import fit_method as fit_method
    from interv.methods.refining import refine as refine
    from interv.report.report import Report as Report
    from interv.report.report import diagnose as diagnose
    from interv.study.study import Study as Study
    from interv.study.study import run_study as run_study
    from interv.tasks.controlled.episode import ControlledEpisode as ControlledEpisode
    from interv.tasks.controlled.episode import controlled as controlled
    from interv.tasks.example import Example as Example
    from interv.tasks.format import PromptFormat as PromptFormat
    from interv.tasks.scenes import scenes as scenes
    from interv.tasks.splits import Splits as Splits
    from interv.tasks.splits import split as split
    from interv.tasks.task import Task as Task
    from interv.theory.profile import site_diagnostics as site_diagnostics
    from interv.theory.rule import Calibration as Calibration


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("interv")
    if name not in _MODULES:
        raise AttributeError(f"module 'interv' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"interv.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
