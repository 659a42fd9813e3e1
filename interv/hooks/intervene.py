"""Editing activations inside the user's own calls."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.identity import ModelIdentity
from interv.hooks.logits import Rows
from interv.hooks.passes import Pass
from interv.hooks.session import Listener, PromptLengths, Visit, listen
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector, Tokens, per_row


class Edit(Protocol):
    """What the hooks and the engine need of an intervention: where, which value, and how."""

    at: Selector
    reads: Site | None  # the site whose state at the last prompt token decides the values
    identity: ModelIdentity | None

    @property
    def sites(self) -> tuple[Site, ...]: ...

    def widths(self) -> list[tuple[Site, int]]:
        """The number of features that it expects at each site that it reads or writes."""

    def values(self, state: Float[Tensor, "batch width"] | None) -> Mapping[Site, Tensor]:
        """By site: [width], [batch, width] or [batch, token, width]. Logits have their own axes for the width."""

    def combine(self, activation: Tensor, value: Tensor) -> Tensor: ...


def parts(edit: Edit) -> list[Edit]:
    """The edit, then its follow-up for the generated tokens if it has one."""
    if (follow_up := getattr(edit, "follow_up", None)) is None:
        return [edit]
    if not isinstance(at := getattr(follow_up, "at", None), str) or at != "generated" or len(parts(follow_up)) > 1:
        raise IntervError('A follow-up is one edit of the generated tokens, as in iv.Static(vectors, at="generated").')
    return [edit, follow_up]


def check_edit(anatomy: Anatomy, edit: Edit) -> None:
    """Raise unless the edit fits the model."""
    if not hasattr(edit, "combine"):
        raise IntervError(f"Expected an intervention, not {type(edit).__name__}. Use iv.Static or iv.load(path).")
    if edit.identity is not None:
        edit.identity.require(anatomy)
    for site, width in (pair for part in parts(edit) for pair in part.widths()):
        if site.has_keys and anatomy.width(site) != width:
            raise IntervError(
                f"{site} has {anatomy.width(site)} heads in this model, and the value has {width}. "
                "Give it [head, key] as its last axes, or name one head."
            )
        if anatomy.width(site) != width:
            raise IntervError(
                f"{site} has width {anatomy.width(site)} in this model, but the intervention has {width} there. "
                "Use the model that it was made for."
            )


class _Editor(Listener):
    writes = True

    def __init__(self, edit: Edit, prompt_lengths: PromptLengths, *, may_idle: bool) -> None:
        super().__init__(edit.at, prompt_lengths)
        self.matched = may_idle
        self.edit, self.reads_prompt_end = edit, edit.reads is not None
        self.values: Mapping[Site, Tensor] | None = None

    def visitors(self) -> list[tuple[Site, Visit]]:
        writers: list[tuple[Site, Visit]] = [
            (site, partial(self._write_logits if site.has_keys else self._write, site)) for site in self.edit.sites
        ]
        return [(self.edit.reads, self._read), *writers] if self.edit.reads else writers

    def begin(self, current: Pass, tokens: Tokens, selected: Tensor, *, continues: bool) -> None:
        if not continues:
            self.values = None if self.edit.reads else self.edit.values(None)
        self.tokens = tokens
        self.here = selected[:, current.past :]
        count = int(self.here.sum())
        self.nowhere, self.everywhere = count == 0, count == self.here.numel()

    def _read(self, activation: Tensor) -> None:
        # Beams of one prompt share this state and are only reordered among themselves, so the values follow them.
        if self.values is None:
            last = self.tokens.select("last")[:, self.tokens.past :]
            if last.any(dim=1).all():
                self.values = self.edit.values(activation[last.to(activation.device)])

    def _write(self, site: Site, activation: Tensor) -> Tensor | None:
        if self.nowhere:
            return None
        edited = self.edit.combine(activation, self._aligned(site, self._value(site)))
        return edited if self.everywhere else torch.where(self.here[:, :, None].to(edited.device), edited, activation)

    def _write_logits(self, site: Site, logits: Tensor, rows: Rows) -> Tensor | None:
        if self.nowhere:
            return None
        value, keys = self._value(site).to(logits.device), logits.shape[-1]
        covered = keys if value.shape[-1] == 1 else value.shape[-1]
        if covered < min(keys, self.tokens.width) or (covered > keys and not self.tokens.growing):
            raise IntervError(
                f"The value at {site} covers {covered} keys and the input has {self.tokens.width} columns. "
                "Give one value for each column, or a single one for all."
            )
        value = nn.functional.pad(value.expand(*value.shape[:-1], covered), (0, keys - covered))
        value = self._aligned(site, value.flatten(-site.axes))
        if value.ndim == 3 and value.shape[1] > 1:
            value = value.take_along_dim(rows.tokens[:, :, None], dim=1)
        edited = self.edit.combine(logits, value.unflatten(-1, logits.shape[2:]))
        here = self.here.to(logits.device).gather(1, rows.tokens)[(..., *[None] * site.axes)]
        return torch.where(here & (torch.arange(keys, device=logits.device) < covered), edited, logits)

    def _value(self, site: Site) -> Tensor:
        if self.values is None:
            raise IntervError(
                "A conditional edit reads the last prompt token, which this pass does not contain. "
                "Run the whole prompt inside the context, in one pass."
            )
        return self.values[site]

    def _aligned(self, site: Site, value: Tensor) -> Tensor:
        """The value, broadcastable against this pass's [batch, token, width]."""
        if value.ndim == 1:
            return value
        rows = len(self.here)
        prompts = rows if self.edit.reads else self.tokens.prompts  # predicted values come one a row
        value = per_row(value, rows, prompts, f"the value at {site}")
        if value.ndim == 2:
            return value[:, None]
        places, count = self.tokens.slots(self.at).to(value.device), self.tokens.slot_count(self.at)
        needed = count or int(places.max()) + 1
        if needed > value.shape[1] or (count and count < value.shape[1]):
            raise IntervError(f"The value at {site} covers {value.shape[1]} tokens, but {needed} are selected.")
        return value.take_along_dim(places[:, self.tokens.past :, None].clamp(min=0), dim=1)


@contextmanager
def intervene(model: nn.Module, *interventions: Edit, prompt_lengths: PromptLengths = None) -> Iterator[None]:
    """Apply the interventions to the model's forward passes and `generate` calls inside the block.

    At a shared site they apply in the order given, after those of any enclosing context.
    """
    anatomy = Anatomy(model)
    if not interventions:
        raise IntervError("iv.intervene needs at least one intervention.")
    for edit in interventions:
        check_edit(anatomy, edit)
    with ExitStack() as stack:
        for edit in interventions:
            for part in parts(edit):  # a pass over prompts alone leaves a follow-up nothing to do
                stack.enter_context(listen(anatomy, _Editor(part, prompt_lengths, may_idle=part is not edit)))
        yield
