"""One thread's hold on a model, shared by the contexts that are open on it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from interv.errors import IntervError
from interv.hooks.anatomy import Anatomy, Visitor
from interv.hooks.passes import Pass, follow
from interv.hooks.sites import Site
from interv.hooks.tokens import Selector, Tokens, checked_selector

PromptLengths = int | Sequence[int] | Tensor | None

_OTHER_THREAD = (
    "Another thread has an interv context open on this model. Open the context in the thread that runs the model, "
    "and let threads take turns or give each its own copy."
)


class Listener(ABC):
    """What an open `record` or `intervene` does in each pass."""

    writes = False

    def __init__(self, at: Selector, prompt_lengths: PromptLengths) -> None:
        self.at = checked_selector(at)
        self.prompt_lengths = None if prompt_lengths is None else torch.as_tensor(prompt_lengths).reshape(-1)
        self.previous: Pass | None = None
        self.matched = False

    @abstractmethod
    def visitors(self) -> list[tuple[Site, Visitor]]:
        """The hooks to install. Those on one site run in this order."""

    @abstractmethod
    def begin(self, current: Pass, tokens: Tokens, selected: Tensor, *, continues: bool) -> None:
        """Prepare for a pass. `continues` says that it extends the sequences of the pass before."""

    def on_pass(self, current: Pass) -> None:
        tokens = self._tokens(current)
        previous = self.previous
        if current.generation:
            continues = previous is not None and previous.generation is current.generation
        else:
            extends = previous is not None and previous.real.shape == (len(current.real), current.past)
            continues = extends and self.prompt_lengths is not None
            if extends and not continues and current.real.shape[1] == current.past + 1:
                self._refuse_ambiguous_step()
        selected = tokens.select(self.at)
        self.matched = self.matched or bool(selected[:, current.past :].any())
        self.previous = current
        self.begin(current, tokens, selected, continues=continues)

    def _tokens(self, current: Pass) -> Tokens:
        lengths = current.real.sum(dim=1)
        if current.generation:
            width = current.generation.prompt_width
            lengths = current.real[:, :width].sum(dim=1) + max(0, width - current.real.shape[1])  # chunked prefill
        elif self.prompt_lengths is not None:
            given = self.prompt_lengths.to(lengths)
            if len(given) not in (1, len(lengths)) or (given < 1).any() or (given > lengths).any():
                raise IntervError(
                    f"prompt_lengths={given.tolist()} does not fit rows of {lengths.tolist()} real tokens. "
                    "Give each row's number of prompt tokens, without padding."
                )
            lengths = given.expand_as(lengths)
        return Tokens(current.real, current.image, lengths, current.past, growing=current.generation is not None)

    def _refuse_ambiguous_step(self) -> None:
        if isinstance(self.at, str) and self.at in ("last", "prompt"):
            raise IntervError(
                f'This looks like a decoding step outside model.generate, where at="{self.at}" would select every new '
                "token. Pass prompt_lengths= for your own loop, or call generate on the model given to the context."
            )


class Session:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.thread = threading.get_ident()
        self.listeners: list[Listener] = []
        self._hooks = ExitStack()
        self._in_pass = False

    def check_thread(self) -> None:
        if threading.get_ident() != self.thread:
            raise IntervError(_OTHER_THREAD)

    def install(self) -> None:
        """Hook the model for the current listeners: edits first, outermost first; records last."""
        self._hooks.close()
        if not self.listeners:
            return
        self._hooks.enter_context(follow(self.anatomy, self._on_pass, self.check_thread))
        for writes in (True, False):
            visitors = [pair for each in self.listeners if each.writes == writes for pair in each.visitors()]
            for site, visit in reversed(visitors) if writes else visitors:
                self._hooks.enter_context(self.anatomy.hook(site, partial(self._visit, visit), prepend=writes))

    def _on_pass(self, current: Pass | None) -> None:
        self._in_pass = current is not None
        if current is not None:
            for listener in self.listeners:
                listener.on_pass(current)

    def _visit(self, visit: Visitor, activation: Tensor) -> Tensor | None:
        self.check_thread()
        if not self._in_pass:
            raise IntervError("A part of the model was called directly, so its tokens are unknown. Call the model.")
        return visit(activation)


_sessions: dict[nn.Module, Session] = {}
_lock = threading.Lock()
_eager = ExitStack()


@contextmanager
def hold(anatomy: Anatomy) -> Iterator[Session]:
    """Reserve the model for this thread."""
    with _lock:
        session = _sessions.get(anatomy.stack)
        outermost = session is None
        if session is None:
            if not _sessions:  # a compiled graph skips hooks that were added after it was traced
                _eager.enter_context(torch.compiler.set_stance("force_eager"))
            session = _sessions[anatomy.stack] = Session(anatomy)
    try:
        session.check_thread()
        yield session
    finally:
        if outermost:
            with _lock:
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
