"""What a study keeps of each episode: the numbers that its tables are made from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from interv.theory.results import EXPLICIT, Evidence
from interv.theory.selection import Standing
from interv.theory.statistics import Interval

_CONTROLS = ("oracle", "shuffled", "random")


@dataclass(frozen=True)
class Score:
    """One run on an episode's test queries."""

    accuracy: float
    accuracy_interval: Interval
    recovery: float | None
    recovery_interval: Interval | None


@dataclass(frozen=True)
class Observation:
    key: str
    model: str
    task: str
    alpha: float | None  # None for a natural task
    seed: int
    queries: int  # in the test split
    test: dict[str, Score]  # zero_shot, explicit, each family and each control
    validation: dict[str, Standing]  # by family, the most accurate first
    followed: list[str]  # the families whose edit has a follow-up vector; the controls have local_conditional's
    prompt_bytes: int
    evidence: Evidence

    @classmethod
    def of(cls, episode: Mapping[str, Any], *, model: str, task: str, alpha: float | None) -> "Observation":
        """From a saved episode, which does not know what its study calls it."""
        families = episode["families"]
        runs = families | {name: episode["controls"][name] for name in _CONTROLS}
        gains = runs["oracle"]["recovery"] is not None
        test = {
            name: Score(accuracy, episode["accuracy_interval"][name], float(name == EXPLICIT) if gains else None, None)
            for name, accuracy in episode["accuracy"].items()
        }
        test |= {name: Score(*(run[field] for field in Score.__annotations__)) for name, run in runs.items()}
        leaders = episode["strongest"], episode["strongest_additive"]
        ranked = sorted(families, key=lambda name: families[name]["validation"]["accuracy"], reverse=True)
        validation = {
            name: Standing(
                families[name]["cost"]["bytes"],
                families[name]["validation"]["recovery"],
                families[name]["searched_recovery"],
                families[name]["confirmed_recovery"],
            )
            for name in (*leaders, *ranked)
        }
        seed, evidence = episode["settings"]["seed"], Evidence(**episode["evidence"])
        followed = [name for name, family in families.items() if family["follow_up"]]
        named = episode["key"], model, task, alpha, seed
        return cls(*named, episode["n"], test, validation, followed, episode["prompt_bytes"], evidence)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Observation":
        nested = {
            "test": {name: Score(**each) for name, each in fields["test"].items()},
            "validation": {name: Standing(**each) for name, each in fields["validation"].items()},
            "evidence": Evidence(**fields["evidence"]),
        }
        return cls(**{**fields, **nested})

    @property
    def cluster(self) -> tuple[str, str, int]:
        """A controlled seed has the same rules and queries at every α, so those episodes are not independent."""
        return self.model, self.task, self.seed

    @property
    def gain(self) -> float:
        return round(self.test[EXPLICIT].accuracy - self.test["zero_shot"].accuracy, 12)

    def recovery(self, run: str) -> float | None:
        return self.test[run].recovery

    def advantage(self, run: str, over: str) -> float | None:
        ours, theirs = self.recovery(run), self.recovery(over)
        # Rounded, or equal differences would not tie in a ranking.
        return None if ours is None or theirs is None else round(ours - theirs, 12)

    def strongest(self, *kinds: str) -> str:
        """Of the families whose name begins with one of these, the most accurate on validation."""
        return next(name for name in self.validation if name.startswith(kinds or ""))
