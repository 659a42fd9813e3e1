"""Reading activations out of the user's own calls."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.logits import Rows
from interv.hooks.passes import Generation, Pass
from interv.hooks.session import Listener, PromptLengths, Visit, listen
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector, Tokens


@dataclass
class _Piece:
    """The tokens kept from one pass, flattened."""

    rows: Tensor
    slots: Tensor
    valid: Tensor
    values: dict[Site, Tensor] = field(default_factory=dict)
    visible: dict[Site, Tensor] = field(default_factory=dict)


class Recording(Mapping[Site, Tensor]):
    """Activations by site: [batch, width] for one token a row, else [batch, token, width].

    Attention logits have [head, key] in place of the width, or [key] for one head.

    Successive calls of the model add rows. `mask` marks the entries that hold a real, selected token.
    """

    def __init__(self, sites: list[Site], at: Selector) -> None:
        self._sites = sites
        self._single = isinstance(at, int) or (isinstance(at, str) and at == "last")
        self._positions = len(at) if isinstance(at, tuple) else 0
        self._pieces: list[_Piece] = []
        self._rows = 0

    def __getitem__(self, site: Site) -> Tensor:
        return self._whole(site, [piece.values.get(site) for piece in self._pieces])

    def visible(self, site: Site) -> Bool[Tensor, "batch *token key"]:
        """The keys that each recorded token attends to. The logits of the others mean nothing."""
        if not site.has_keys:
            raise IntervError(f"{site} has no keys. Use .mask for the tokens that were recorded.")
        return self._whole(site, [piece.visible.get(site) for piece in self._pieces])

    def _whole(self, site: Site, found: list[Tensor | None]) -> Tensor:
        if site not in self._sites:
            raise KeyError(f"{site} was not recorded")
        if len(parts := [part for part in found if part is not None]) < len(found):
            raise IntervError(f"A forward pass stopped before it reached {site}, so its record is incomplete.")
        if site.has_keys and parts:  # each step of a generation has one more
            keys = max(part.shape[-1] for part in parts)
            parts = [nn.functional.pad(part, (0, keys - part.shape[-1])) for part in parts]
        return self._assemble(parts)

    @property
    def mask(self) -> Bool[Tensor, "batch *token"]:
        return self._assemble([piece.valid for piece in self._pieces])

    def _assemble(self, parts: list[Tensor]) -> Tensor:
        if not parts:
            raise IntervError("Nothing was recorded. Call the model inside the with block.")
        values = torch.cat(parts)
        rows = torch.cat([piece.rows for piece in self._pieces]).to(values.device)
        places = torch.cat([piece.slots for piece in self._pieces]).to(values.device)
        if self._single and sum(int(piece.valid.sum()) for piece in self._pieces) != self._rows:
            raise IntervError("Some rows never reached the selected token. Pass a list of positions and use .mask.")
        whole = values.new_zeros(self._rows, self._positions or int(places.max()) + 1, *values.shape[1:])
        whole[rows, places] = values
        return whole[:, 0] if self._single else whole

    def __contains__(self, site: object) -> bool:
        return site in self._sites

    def __iter__(self) -> Iterator[Site]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        return f"Recording({len(self)} sites, {self._rows} rows)"


class _Recorder(Listener):
    def __init__(self, sites: list[Site], at: Selector, prompt_lengths: PromptLengths, *, detach: bool) -> None:
        super().__init__(at, prompt_lengths)
        self.recording, self.detach = Recording(sites, self.at), detach
        self.index: tuple[Tensor, Tensor] | None = None

    def visitors(self) -> list[tuple[Site, Visit]]:
        return [(site, partial(self._keep_logits if site.has_keys else self._keep, site)) for site in self.recording]

    def begin(self, current: Pass, tokens: Tokens, selected: Tensor, *, continues: bool) -> None:
        generation = current.generation
        beams = generation.beams if generation else 1
        if not continues:
            self.first_row, self.seen = self.recording._rows, current.past
            self.recording._rows += len(selected) // beams
        # Without a cache each step recomputes the columns before it, and those are already kept.
        fresh = torch.arange(selected.shape[1], device=selected.device) >= self.seen
        self.seen = selected.shape[1]
        keep = fresh & (selected | (isinstance(self.at, str) and self.at == "all"))
        valid = selected & self._unfinished(generation, keep) if generation else selected
        self.here = keep[:, current.past :]
        rows, columns = keep[::beams].nonzero(as_tuple=True)
        self.index = (rows * beams, columns - current.past) if len(rows) else None
        if self.index:
            places = tokens.slots(self.at)[rows * beams, columns]
            self.recording._pieces.append(_Piece(rows + self.first_row, places, valid[rows * beams, columns]))

    def _unfinished(self, generation: Generation, keep: Tensor) -> Tensor:
        """False where `generate` feeds a row only because other rows go on."""
        if (generation.beams > 1 or generation.speculative) and keep[:, generation.prompt_width :].any():
            raise IntervError(
                "Beam search and assisted generation discard some of the tokens that they compute. Record prompt "
                "tokens only, or record a forward pass over the finished text with prompt_lengths=."
            )
        unfinished = torch.ones_like(keep)
        if generation.finished is not None:
            unfinished[:, -1] = ~generation.finished
        return unfinished

    def _keep(self, site: Site, activation: Tensor) -> None:
        if self.index:
            rows, columns = (index.to(activation.device) for index in self.index)
            source = activation.detach() if self.detach else activation
            self.recording._pieces[-1].values[site] = source[rows, columns]

    def _keep_logits(self, site: Site, logits: Tensor, computed: Rows) -> None:
        if self.index:
            rows, columns = (index.to(logits.device) for index in self.index)
            places = (computed.tokens[rows] == columns[:, None]).int().argmax(dim=1)
            piece = self.recording._pieces[-1]
            piece.values[site] = (logits.detach() if self.detach else logits)[rows, places]
            piece.visible[site] = computed.visible[rows, places]


@contextmanager
def record(
    model: nn.Module,
    sites: Site | Iterable[Site],
    *,
    at: Selector = "last",
    prompt_lengths: PromptLengths = None,
    detach: bool = True,
) -> Iterator[Recording]:
    """Keep copies of the activations at `sites`, on the tokens `at`, from the model's calls inside the block.

    A record sees every edit at its site, however the contexts are nested.
    """
    anatomy = Anatomy(model)
    recorder = _Recorder(anatomy.checked(sites), at, prompt_lengths, detach=detach)
    with listen(anatomy, recorder):
        yield recorder.recording
