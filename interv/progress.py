"""Progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Stages:
    """Shows one bar at a time, and a line for each finished stage."""

    def __init__(self, *, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, highlight=False, markup=False)
        self.seconds: dict[str, float] = {}
        self.advance: Callable[[float], None] = lambda _: None  # takes the fraction done of the current run

    def fresh(self) -> "Stages":
        """Shown alike, with no times of its own yet."""
        return Stages(shown=not self._console.quiet)

    @contextmanager
    def still(self) -> Iterator[None]:
        """Inside, the bar does not move."""
        before, self.advance = self.advance, lambda _: None
        try:
            yield
        finally:
            self.advance = before

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start, before = time.perf_counter(), self.advance
        live = not self._console.quiet and (self._console.is_terminal or self._console.is_jupyter)
        columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=self._console, transient=True, disable=not live) as bar:
            task = bar.add_task(name, total=None)
            self.advance = lambda done: bar.update(task, total=1, completed=min(done, 0.999))  # 1 would stop the clock
            try:
                yield
            finally:
                self.advance = before
        self.seconds[name] = time.perf_counter() - start
        self._console.print(f"{name}: {self.seconds[name]:.0f} s", style="dim")
