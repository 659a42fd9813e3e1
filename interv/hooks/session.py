"""One thread's hold on a model, shared by the contexts that are open on it."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy
from interv.hooks.logits import Call, Logits, Rows, tap
from interv.hooks.passes import Pass, follow
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector, Tokens, checked_selector, counts_from_prompt_end, per_row

PromptLengths = int | Sequence[int] | Tensor | None
Visit = Callable[..., Tensor | None]
"""A Visitor. At attention logits it takes their Rows too, and sees no head axis if its site names a head."""

_OTHER_THREAD = (
    "Another thread has an interv context open on this model. Open the context in the thread that runs the model, "
    "and let threads take turns or give each its own copy."
)


def _checked_lengths(prompt_lengths: int | Sequence[int] | Tensor) -> Tensor:
    lengths = torch.as_tensor(prompt_lengths)
    if lengths.ndim > 1 or lengths.is_floating_point() or lengths.dtype == torch.bool or (lengths < 1).any():
        raise IntervError("prompt_lengths= takes a whole number above 0, or one for each row.")
    return lengths.reshape(-1).clone()


class Listener(ABC):
    """What an open `record` or `intervene` does in each pass."""

    writes = False
    reads_prompt_end = False
    only_reads_logits = False  # though it writes elsewhere
    here: Bool[Tensor, "batch token"]  # the tokens of the running pass that it acts on; `begin` sets it

    def __init__(self, at: Selector, prompt_lengths: PromptLengths) -> None:
        self.at = checked_selector(at)
        self.prompt_lengths = None if prompt_lengths is None else _checked_lengths(prompt_lengths)
        self.previous: Pass | None = None
        self.matched = False

    @abstractmethod
    def visitors(self) -> list[tuple[Site, Visit]]:
        """The hooks to install. Those on one site run in this order."""

    @abstractmethod
    def begin(self, current: Pass, tokens: Tokens, selected: Tensor, *, continues: bool) -> None:
        """Prepare for a pass. `continues` says that it extends the sequences of the pass before."""

    def on_pass(self, current: Pass) -> None:
        tokens = self._tokens(current)
        previous = self.previous
        if current.generation and previous is not None and previous.generation:
            continues = previous.generation is current.generation
        else:
            extends = previous is not None and previous.real.shape == (len(current.real), current.past)
            continues = extends and self.prompt_lengths is not None and current.generation is None
            if extends and self.prompt_lengths is None:
                self._refuse_ambiguous_extension(current)
        selected = tokens.select(self.at)
        self.matched = self.matched or bool(selected[:, current.past :].any())
        self.previous = current
        self.begin(current, tokens, selected, continues=continues)

    def _tokens(self, current: Pass) -> Tokens:
        generation, (rows, columns) = current.generation, current.real.shape
        prompts, width = (generation.prompts, generation.prompt_width) if generation else (rows, columns)
        lengths = current.real[:, :width].sum(dim=1) + max(0, width - columns)  # a prefill may come in chunks
        if self.prompt_lengths is not None:
            given = per_row(self.prompt_lengths.to(lengths), rows, prompts, "prompt_lengths=")
            if (given > lengths).any():
                raise IntervError(
                    f"prompt_lengths={given.tolist()} does not fit rows of {lengths.tolist()} real tokens. "
                    "Give each row's number of prompt tokens, without padding."
                )
            lengths = given
        growing = generation is not None
        return Tokens(current.real, current.image, lengths, current.past, growing, prompts, width)

    def _refuse_ambiguous_extension(self, current: Pass) -> None:
        """The pass before counted as a whole prompt, and this one adds to its cache."""
        by_end = counts_from_prompt_end(self.at) or self.reads_prompt_end
        if current.generation is None and current.real.shape[1] == current.past + 1:
            name = self.at if isinstance(self.at, str) else None
            # Every decoding step belongs to the answer, wherever the prompt ended.
            if name == "prompt" or self.reads_prompt_end or (by_end and name != "answer"):
                raise IntervError(
                    "This looks like a decoding step outside model.generate, where every new token would count as "
                    "the prompt's last. Pass prompt_lengths= for your own loop, or call generate on the model given "
                    "to the context."
                )
        elif self.writes and by_end:
            raise IntervError(
                "This pass continues one that was edited as a whole prompt. Run a shared prefix before the with "
                "block, or pass prompt_lengths= if the prompt did end there."
            )


class Session:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.thread = threading.get_ident()
        self.listeners: list[Listener] = []
        self.holders = 0
        self._hooks = ExitStack()
        self._following: ExitStack | None = None
        self._shape: tuple[int, int] | None = None  # rows and new tokens of the pass that is running
        self._unreached: set[Site] = set()
        self._sites: set[Site] = set()

    def check_thread(self) -> None:
        if threading.get_ident() != self.thread:
            raise IntervError(_OTHER_THREAD)

    def install(self) -> None:
        """Hook the model for the current listeners: edits first, outermost first; records last."""
        self._hooks.close()
        self._sites.clear()
        if self.listeners and self._following is None:
            self._following = ExitStack()
            self._following.enter_context(follow(self.anatomy, self._on_start, self._on_end, self.check_thread))
        elif not self.listeners and self._following is not None:
            self._following.close()
            self._following = None
        by_layer = defaultdict(list)
        for writes in (True, False):
            visitors = [(each, *pair) for each in self.listeners if each.writes == writes for pair in each.visitors()]
            self._sites.update(site for _, site, _ in visitors)
            for listener, site, visit in visitors:
                if site.has_keys:
                    by_layer[site.layer].append((listener, site, visit))
            for _, site, visit in reversed(visitors) if writes else visitors:
                if not site.has_keys:
                    hook = self.anatomy.hook(site, partial(self._visit, site, visit), prepend=writes)
                    self._hooks.enter_context(hook)
        for layer, visitors in by_layer.items():
            self._hooks.enter_context(tap(self.anatomy, layer, partial(self._visit_logits, visitors)))

    def _on_start(self, current: Pass) -> None:
        for listener in self.listeners:
            listener.on_pass(current)
        self._shape = (len(current.real), current.real.shape[1] - current.past)
        self._columns = current.real.shape[1]
        self._unreached = set(self._sites)

    def _on_end(self, completed: bool) -> None:
        if threading.get_ident() != self.thread:  # a refused call must not end ours
            return
        unreached, self._unreached, self._shape = self._unreached, set(), None
        if completed and unreached:
            raise IntervError(
                f"The model ran without computing {min(unreached, key=lambda site: site.order)}. "
                "Undo whatever skips or replaces that module, such as a fused kernel, or use another site."
            )

    def _visit(self, site: Site, visit: Visit, activation: Tensor) -> Tensor | None:
        self._reach(site, activation)
        return visit(activation)

    def _visit_logits(self, visitors: list[tuple[Listener, Site, Visit]], call: Call) -> None:
        for _, site, _ in visitors:
            self._reach(site, call.query[:, 0])

        def visit_all(logits: Logits, rows: Rows) -> Logits:
            for _, site, visit in visitors:
                if (edited := visit(logits if site.head is None else logits[:, :, site.head], rows)) is not None:
                    logits = edited if site.head is None else logits.select_scatter(edited, 2, site.head)
            return logits

        wanted = torch.stack([listener.here for listener, _, _ in visitors])
        written = wanted[[each.writes and not each.only_reads_logits for each, _, _ in visitors]].any(dim=0)
        if wanted.any():
            call.revise(wanted.any(dim=0), written, self._columns, visit_all)

    def _reach(self, site: Site, activation: Tensor) -> None:
        self.check_thread()
        if self._shape is None:
            raise IntervError("A part of the model was called directly, so its tokens are unknown. Call the model.")
        if activation.shape[:-1] != self._shape:
            raise IntervError(
                f"{site} has shape {list(activation.shape)} in a pass over {list(self._shape)} tokens, so its tokens "
                "are unknown. Turn off whatever splits or drops tokens, such as chunk_size_feed_forward."
            )
        self._unreached.discard(site)


_sessions: dict[nn.Module, Session] = {}
_lock = threading.Lock()
_eager = ExitStack()


@contextmanager
def hold(anatomy: Anatomy) -> Iterator[Session]:
    """Reserve the model for this thread."""
    with _lock:
        session = _sessions.get(anatomy.stack)
        if session is None:
            if not _sessions:  # a compiled graph skips hooks that were added after it was traced
                _eager.enter_context(torch.compiler.set_stance("force_eager"))
            session = _sessions[anatomy.stack] = Session(anatomy)
        session.check_thread()
        session.holders += 1
    try:
        yield session
    finally:
        with _lock:
            session.holders -= 1
            if not session.holders:
                del _sessions[anatomy.stack]
                if not _sessions:
                    _eager.close()


@contextmanager
def listen(anatomy: Anatomy, listener: Listener) -> Iterator[None]:
    with hold(anatomy) as session:
        session.listeners.append(listener)
        try:
            session.install()
            yield
        finally:
            session.listeners.remove(listener)
            session.install()
    if listener.previous is not None and not listener.matched:
        at = "the mask" if isinstance(listener.at, Tensor) else f"at={listener.at!r}"
        raise IntervError(
            f"The model ran, but {at} selected no token. A forward pass outside generate is all prompt unless "
            'prompt_lengths= says otherwise, and "image" needs image tokens in input_ids.'
        )
