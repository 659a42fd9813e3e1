"""Which family to recommend: the rule's pick, and its confirmation. Both see validation figures only."""

from collections.abc import Mapping
from dataclasses import dataclass

from interv.theory.results import EXPLICIT, Evidence, Selection
from interv.theory.rule import Calibration
from interv.theory.search import FAMILIES, ROUTING
from interv.theory.settings import BEST, Settings


@dataclass(frozen=True)
class Standing:
    """A family's best edit on validation. Recoveries are None if the demonstrations gain nothing there."""

    bytes: int
    recovery: float | None
    searched: float | None  # on the half that chose it
    confirmed: float | None  # on the other half


def select(
    evidence: Evidence,
    families: Mapping[str, Standing],
    calibration: Calibration,
    *,
    target: float | str,
    confirm: bool,
) -> Selection:
    """`families` has the most accurate first."""
    strongest = next(iter(families))
    if (most := families[strongest].recovery) is None:
        return Selection(EXPLICIT, "no_gain", EXPLICIT, [], {})
    # Routing is sized to match a conditional edit, and is slower to apply than any additive one.
    by_cost = sorted(families, key=lambda name: (name == ROUTING, families[name].bytes, FAMILIES.index(name)))
    wanted = float(Settings.target if target == BEST else target)
    candidates, predicted = calibration.candidates(evidence), calibration.predicted(evidence)
    pick = next((name for name in by_cost if name in candidates and predicted[name] >= wanted), EXPLICIT)

    def holds(name: str) -> bool:
        """A family that the rule passed over has to reach the target on both halves."""
        passed_over = pick == EXPLICIT or by_cost.index(name) < by_cost.index(pick)
        recoveries = families[name].confirmed, *[families[name].searched] * passed_over
        return all(each is not None and each >= wanted for each in recoveries)

    if target == BEST:
        family, reason = (strongest, "most_accurate") if most > 0 else (EXPLICIT, "missed_target")
    elif confirm:
        family = next(filter(holds, by_cost), EXPLICIT)
        reason = "missed_target" if family == EXPLICIT else "reached_target"
    else:
        family, reason = pick, "rule"
    return Selection(family, reason, pick, candidates, predicted)
