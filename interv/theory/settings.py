"""What a diagnosis is asked to do."""

import math
from dataclasses import dataclass

from interv.errors import IntervError
from interv.tasks.metrics import METRICS

BEST = "best"


@dataclass(frozen=True)
class Protocol:
    """What the search may choose from, besides the sites."""

    contrasts: tuple[str, ...]
    scales: tuple[float, ...]
    timings: tuple[str, ...]
    predictors: tuple[str, ...]  # sites are screened with the first
    multi_site_fits: tuple[str, ...]
    follow_up: bool


PROTOCOLS = {
    "default": Protocol(
        ("total", "mapping"),
        (0.5, 0.75, 1, 1.5, 2, 4),
        ("last", "answer"),
        ("ridge", "mlp"),
        ("separate", "sequential"),
        follow_up=True,
    ),
    "paper": Protocol(("mapping",), (1,), ("last",), ("mlp",), ("separate",), follow_up=False),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    shots: int = 16
    queries: int = 100
    counterfactuals: int = 5
    seed: int = 0
    target: float | str = 0.65
    protocol: str = "default"
    scoring: str | None = None
    template: str | None = None
    image_size: int | None = None
    tiling: bool = False

    def __post_init__(self) -> None:
        if self.target != BEST and (isinstance(self.target, str) or not 0 < self.target < math.inf):
            raise IntervError(f'The target is a recovery above 0, such as 0.65, or "{BEST}"; got {self.target!r}.')
        if self.protocol not in PROTOCOLS:
            raise IntervError(f"Unknown protocol {self.protocol!r}. Use one of: {', '.join(PROTOCOLS)}.")
        if self.scoring not in (None, *METRICS):
            raise IntervError(f"Unknown scoring {self.scoring!r}. Use one of: {', '.join(METRICS)}.")
        if self.counterfactuals < 1:
            raise IntervError(f"A diagnosis needs at least 1 counterfactual; got {self.counterfactuals}.")
        if self.seed < 0:
            raise IntervError(f"The seed is a whole number from 0; got {self.seed}.")
