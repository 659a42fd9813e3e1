"""Opening a saved intervention."""

import os
from typing import Any

from torch import Tensor

from interv.container import corrupt
from interv.errors import IntervError
from interv.hooks.identity import ModelIdentity
from interv.hooks.sites import Site
from interv.interventions.affine import Affine
from interv.interventions.base import FILE, Intervention
from interv.interventions.conditional import Conditional
from interv.interventions.gated_routing import GatedRouting
from interv.interventions.head_shift import HeadShift
from interv.interventions.routing import Routing
from interv.interventions.static import Static
from interv.tasks.format import PromptFormat

KINDS: dict[str, type[Intervention]] = {
    kind.kind: kind for kind in (Static, Conditional, Routing, Affine, HeadShift, GatedRouting)
}
_FOLLOW_UP = "follow_up."  # in front of its tensors' names


def load(path: str | os.PathLike[str], *, any_model: bool = False) -> Intervention:
    """Read an intervention. It refuses every model but its own, unless `any_model` is set."""
    tensors, fields = FILE.read(path)
    if isinstance(kind := fields.get("kind"), str) and kind not in KINDS:
        raise IntervError(f"{path} holds a {kind!r} intervention, which this release cannot read. Upgrade interv.")
    try:
        edit = _build(fields, tensors)
        if follow_up := fields.get("follow_up"):
            own = {name.removeprefix(_FOLLOW_UP): t for name, t in tensors.items() if name.startswith(_FOLLOW_UP)}
            edit.follow_up = _build(follow_up, own)
        edit.identity = ModelIdentity(**fields["model"]) if fields["model"] and not any_model else None
        edit.format = fields["prompt"] and PromptFormat(**fields["prompt"])
    except (KeyError, TypeError, ValueError) as error:
        raise corrupt(path, repr(error)) from error
    return edit


def _build(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Intervention:
    return KINDS[fields["kind"]].from_tensors(
        [Site.parse(name) for name in fields["sites"]],
        fields["reads"] and Site.parse(fields["reads"]),
        tensors,
        at=tensors["mask"] if fields["at"] == "mask" else fields["at"],
        operation=fields["operation"],
    )
