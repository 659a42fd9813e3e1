"""Our sites and edits inside nnsight's own traces.

nnsight pauses the user's code at each value that it asks for, so values must be asked for in the order that the model
computes them. Edits go through the same editors as in `intervene`, which are handed those values in place of hooks.
"""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy, Visitor, unwrapped
from interv.hooks.edit import Edit, check_edit
from interv.hooks.intervene import editors
from interv.hooks.passes import describe
from interv.hooks.session import Listener
from interv.hooks.sites import Site


class InTrace:
    """Make one before `model.trace` or `model.generate`, and call its methods inside."""

    def __init__(self, model: Any) -> None:
        if unwrapped(model) is model:
            raise IntervError("This is for nnsight's models. With any other, use iv.record and iv.intervene.")
        self.anatomy, self._envoys = Anatomy(model), model.interleaver.envoys

    def read(self, site: Site) -> Float[Tensor, "batch token width"]:
        """The activation at every token of the running pass."""
        found: list[Tensor] = []
        self._visit(site, found.append, writes=False)
        return found[0]

    def write(self, site: Site, value: Tensor) -> None:
        """Replace it with a value that broadcasts to [batch, token, width]."""
        self._visit(site, lambda old: value.to(old).expand_as(old).clone(), writes=True)

    def steering(self, *interventions: Edit) -> "Steering":
        """For one trace, or one invoke of a trace."""
        for edit in interventions:
            check_edit(self.anatomy, edit)
            for editor in editors(edit, None):
                for site, _ in editor.visitors():
                    _require_module_value(site)
        return Steering(self, interventions)

    def _visit(self, site: Site, visit: Visitor, *, writes: bool) -> None:
        self.anatomy.width(site)
        _require_module_value(site)
        module, side, change = self.anatomy.tapped(site, visit)
        changed = change(getattr(envoy := self._envoys[id(module)], side))
        if writes:
            setattr(envoy, side, changed)


class Steering:
    """Call it once in each pass, before reading any value. The first pass that it sees is the prompt."""

    def __init__(self, trace: InTrace, edits: tuple[Edit, ...]) -> None:
        self._trace, self._edits, self._editors = trace, edits, list[Listener]()
        self._columns = 0

    def __call__(self) -> None:
        anatomy = self._trace.anatomy
        args, kwargs = self._trace._envoys[id(anatomy.base)].inputs
        current = describe(anatomy, args, kwargs, None)
        if not self._editors:
            if current.past:
                raise IntervError("Steering must start at the prompt, so that it knows where that ends.")
            self._editors = [each for edit in self._edits for each in editors(edit, current.real.sum(dim=1))]
        elif current.past != self._columns:
            raise IntervError(
                "This pass does not extend the steering's last. Make a new one for each trace, and use a cache."
            )
        self._columns = current.real.shape[1]
        for editor in self._editors:
            editor.on_pass(current)
            if not editor.matched and str(editor.at) == "image":
                raise IntervError('at="image" selected no token. It needs image tokens in input_ids.')
        for site, visit in sorted(
            (pair for each in self._editors for pair in each.visitors()), key=lambda p: p[0].order
        ):
            self._trace._visit(site, visit, writes=True)


def _require_module_value(site: Site) -> None:
    if site.has_keys:
        raise IntervError(f"nnsight has no value for {site}. Open iv.record or iv.intervene around the trace instead.")
