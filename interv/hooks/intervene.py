"""Editing activations inside the user's own calls."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.edit import Edit, GatedEdit, RoutingEdit, check_edit, gated, parts, routes
from interv.hooks.logits import Rows
from interv.hooks.passes import Pass
from interv.hooks.session import Listener, PromptLengths, Visit, listen
from interv.hooks.sites import Site
from interv.hooks.tokens import Tokens, per_row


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
        reached = torch.arange(keys, device=logits.device) < covered
        return torch.where(self._selected(site, rows) & reached, edited, logits)

    def _selected(self, site: Site, rows: Rows) -> Tensor:
        """Which of the computed rows this edit acts on, broadcastable against their logits."""
        return self.here.to(rows.tokens.device).gather(1, rows.tokens)[(..., *[None] * site.axes)]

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


class _Router(_Editor):
    """Keeps the keys' low-rank projections from pass to pass. Only the prompt's are used, and beams share those."""

    edit: RoutingEdit

    def visitors(self) -> list[tuple[Site, Visit]]:
        readers = (("q", self._read_queries), ("k", self._read_keys))
        read = [(Site(kind, site.layer), partial(reader, site)) for site in self.edit.sites for kind, reader in readers]
        return [*read, *super().visitors()]

    def begin(self, current: Pass, tokens: Tokens, selected: Tensor, *, continues: bool) -> None:
        super().begin(current, tokens, selected, continues=continues)
        if current.past and not continues:
            raise IntervError(
                "A routing edit needs the keys of the whole prompt, and some are already in the cache. "
                "Run the whole prompt inside the context."
            )
        if not current.past:
            self.keys: dict[Site, Tensor] = {}
        self.queries: dict[Site, Tensor] = {}

    def _read_queries(self, site: Site, activation: Tensor) -> None:
        self.queries[site] = activation

    def _read_keys(self, site: Site, activation: Tensor) -> None:
        new = self.edit.project_keys(site, activation)
        self.keys[site] = torch.cat([self.keys.get(site, new)[:, : self.tokens.past], new], dim=1)

    def _write_logits(self, site: Site, logits: Tensor, rows: Rows) -> Tensor | None:
        if self.nowhere:
            return None
        own = self.tokens.select("prompt") & (self.tokens.real.cumsum(dim=1) > self.edit.skip)
        queries = self.queries[site].take_along_dim(rows.tokens[:, :, None], dim=1)
        bias = self.edit.bias(site, self._value(site), queries, self.keys[site], own)
        return torch.where(self._selected(site, rows), logits + bias, logits)


class _Gater(_Editor):
    edit: GatedEdit
    only_reads_logits = True

    def visitors(self) -> list[tuple[Site, Visit]]:
        read = [(Site("attn_logits", site.layer), partial(self._read_gates, site)) for site in self.edit.sites]
        return [*read, *super().visitors()]

    def _read_gates(self, site: Site, logits: Tensor, rows: Rows) -> None:
        log_sums = logits.masked_fill(~rows.visible[:, :, None], torch.finfo(logits.dtype).min).logsumexp(dim=-1)
        found = self.edit.gates(site, rows.queries, log_sums)
        whole = found.new_zeros(*self.here.shape, found.shape[-1])
        self.gates = whole.scatter(1, rows.tokens[:, :, None].expand_as(found), found)

    def _aligned(self, site: Site, value: Tensor) -> Tensor:
        return (self.gates[..., None] * value.to(self.gates.device).unflatten(-1, (self.gates.shape[-1], -1))).flatten(
            2
        )


def editors(edit: Edit, prompt_lengths: PromptLengths) -> Iterator[Listener]:
    for part in parts(edit):  # a pass over prompts alone leaves a follow-up nothing to do
        kind = _Router if routes(part) else _Gater if gated(part) else _Editor
        yield kind(part, prompt_lengths, may_idle=part is not edit)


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
            for editor in editors(edit, prompt_lengths):
                stack.enter_context(listen(anatomy, editor))
        yield
