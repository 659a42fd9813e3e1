"""What the library asks of a model, whichever way it is computed."""

from collections.abc import Callable, Sequence
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from interv.hooks.edit import Edit
from interv.hooks.sites import Site
from interv.tasks.prompts import Prompt

Edits = Sequence[Edit | None]  # None is the unedited model
Answers = Sequence[Sequence[Sequence[int]]]  # by prompt, the token ids of each candidate answer
Unfinished = Callable[[int, tuple[int, ...]], bool]  # whether a prompt's answer so far should be continued
Sink = Callable[[slice, dict[Site, Tensor]], None]  # takes some prompts' states
KeySink = Callable[[slice, int, Float[Tensor, "prompt key width"]], None]  # takes some prompts' keys at a layer
Tick = Callable[[float], None]  # told the fraction that is done


class Backend(Protocol):
    def states(self, prompts: Sequence[Prompt], edit: Edit | None, sites: list[Site], sink: Sink) -> None:
        """Hand `sink` each site's [prompt, width] activations at the last token, once for each slice of prompts.

        Attention logits are left-padded with zeros, and are not read under an edit.
        """

    def endings(self, prompts: Sequence[Prompt], counts: Sequence[int], sites: list[Site]) -> list[dict[Site, Tensor]]:
        """By prompt, each site's [token, width] activations at so many of its last tokens, on the CPU."""

    def keys(self, prompts: Sequence[Prompt], layers: Sequence[int], sink: KeySink) -> None:
        """Hand `sink` every token's keys before rotary embedding, left-padded with zeros."""

    def score(self, prompts: Sequence[Prompt], edits: Edits, answers: Answers) -> Float[Tensor, "edit prompt answer"]:
        """Each answer's log-probability; minus infinity where a prompt has fewer answers."""

    def generate(
        self, prompts: Sequence[Prompt], edits: Edits, unfinished: Unfinished, watched: Sequence[int]
    ) -> tuple[list[list[tuple[int, ...]]], Float[Tensor, "edit prompt"]]:
        """Greedy tokens by edit and prompt, and the log-probability that each prompt's `watched` token comes first."""
