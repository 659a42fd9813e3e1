"""Which family to recommend. It sees validation figures only."""

from collections.abc import Mapping

from interv.theory.results import EXPLICIT
from interv.theory.settings import BEST


def select(recoveries: Mapping[str, float | None], costs: Mapping[str, float], target: float | str) -> tuple[str, str]:
    """The family and the reason for it. Of equally accurate families, the one listed first is taken."""
    known = {name: value for name, value in recoveries.items() if value is not None}
    if not known:
        return EXPLICIT, "no_gain"
    if target == BEST:
        best = max(known, key=known.__getitem__)
        return (best, "most_accurate") if known[best] > 0 else (EXPLICIT, "missed_target")
    sufficient = [name for name, value in known.items() if value >= float(target)]
    return (min(sufficient, key=costs.__getitem__), "reached_target") if sufficient else (EXPLICIT, "missed_target")
