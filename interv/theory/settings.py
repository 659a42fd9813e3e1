"""What a diagnosis is asked to do."""

from dataclasses import dataclass
from numbers import Integral

from interv.errors import IntervError
from interv.tasks.metrics import METRICS

BEST = "best"
_HIGHEST_TARGET = 4  # an edit can beat its demonstrations, but a larger number is a percentage


@dataclass(frozen=True)
class Protocol:
    """What the search may choose from, besides the sites."""

    contrasts: tuple[str, ...]  # κ is measured with the first
    scales: tuple[float, ...]
    probe_scales: tuple[float, ...]  # for κ
    timings: tuple[str, ...]
    predictors: tuple[str, ...]  # sites are screened with the first
    multi_site_fits: tuple[str, ...]
    follow_up: bool


PROTOCOLS = {
    "default": Protocol(
        contrasts=("total", "mapping"),
        scales=(0.5, 0.75, 1, 1.5, 2, 4),
        probe_scales=(1, 2, 4),
        timings=("last", "answer"),
        predictors=("ridge", "mlp"),
        multi_site_fits=("separate", "sequential"),
        follow_up=True,
    ),
    "paper": Protocol(
        contrasts=("mapping",),
        scales=(1,),
        probe_scales=(1,),
        timings=("last",),
        predictors=("mlp",),
        multi_site_fits=("separate",),
        follow_up=False,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    shots: int = 16
    queries: int = 100
    counterfactuals: int = 5
    seed: int = 0
    target: float | str = 0.65
    confirm: bool = True
    protocol: str = "default"
    scoring: str | None = None
    template: str | None = None
    image_size: int | None = None
    tiling: bool = False

    def __post_init__(self) -> None:
        for name in ("shots", "queries", "counterfactuals", "seed", "image_size"):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, Integral):
                    raise IntervError(f"{name} is a whole number; got {value!r}.")
                object.__setattr__(self, name, int(value))  # JSON does not take NumPy's numbers
        if self.target != BEST:
            if isinstance(self.target, str) or not 0 < self.target <= _HIGHEST_TARGET:
                raise IntervError(
                    f'The target is a recovery above 0 and up to {_HIGHEST_TARGET}, such as 0.65 for 65%, or "{BEST}"; '
                    f"got {self.target!r}."
                )
            object.__setattr__(self, "target", float(self.target))
        for name in ("tiling", "confirm"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.target == BEST and not self.confirm:
            raise IntervError(f'The rule alone needs a target that is a number. Give one instead of "{BEST}".')
        if self.protocol not in PROTOCOLS:
            raise IntervError(f"Unknown protocol {self.protocol!r}. Use one of: {', '.join(PROTOCOLS)}.")
        if self.scoring not in (None, *METRICS):
            raise IntervError(f"Unknown scoring {self.scoring!r}. Use one of: {', '.join(METRICS)}.")
        if self.counterfactuals < 1:
            raise IntervError(f"A diagnosis needs at least 1 counterfactual; got {self.counterfactuals}.")
        if self.seed < 0:
            raise IntervError(f"The seed is a whole number from 0; got {self.seed}.")
