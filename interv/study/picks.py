"""How good the selector's picks are on the test queries of natural tasks, beside picks that ignore the task."""

from collections.abc import Callable, Iterator, Sequence

from interv.study.observation import Observation
from interv.study.resampling import Estimate
from interv.study.summaries import average, count
from interv.study.table import PERCENT, WHOLE, Table
from interv.theory.results import EXPLICIT
from interv.theory.rule import Calibration
from interv.theory.search import FAMILIES
from interv.theory.selection import select
from interv.theory.statistics import accuracy

CLEAR_GAIN = 0.15

Policy = Callable[[Observation], str]


def pick(each: Observation, calibration: Calibration, target: float, *, confirm: bool) -> str:
    return select(each.evidence, each.validation, calibration, target=target, confirm=confirm).family


def is_right(each: Observation, family: str, target: float) -> bool:
    """Whether the family reaches the target or, on abstaining, none does."""
    sufficient = [name for name in FAMILIES if (each.recovery(name) or 0) >= target]
    return not sufficient if family == EXPLICIT else family in sufficient


def _best(each: Observation) -> str:
    return max(FAMILIES, key=lambda name: (each.test[name].accuracy, -each.validation[name].bytes))


def _regret(each: Observation, family: str) -> float:
    """Demonstrations can beat every family, and that must not pay for a poor pick elsewhere."""
    return 100 * max(0, each.test[_best(each)].accuracy - each.test[family].accuracy)


def _bytes(each: Observation, family: str) -> int:
    return each.prompt_bytes if family == EXPLICIT else each.validation[family].bytes


def selector(observations: Sequence[Observation], calibration: Calibration, target: float) -> Iterator[Table]:
    """Nothing, if no natural episode has a clear gain."""
    group = [each for each in observations if each.alpha is None and each.gain >= CLEAR_GAIN]
    if not group:
        return

    def row(policy: Policy) -> dict[str, Estimate]:
        # A bootstrap would give no width to a share of 100%.
        right = accuracy([is_right(each, policy(each), target) for each in group], [each.cluster for each in group])
        return {
            "Right": Estimate(right.value, right.interval, right.n),
            "Abstentions": count(sum(policy(each) == EXPLICIT for each in group), group),
            "Regret, points": average(group, lambda each: _regret(each, policy(each))),
            "Cost, kB": average(group, lambda each: _bytes(each, policy(each)) / 1000),
        }

    policies: dict[str, Policy] = {
        "The rule": lambda each: pick(each, calibration, target, confirm=False),
        "The rule, confirmed": lambda each: pick(each, calibration, target, confirm=True),
        "The best family on validation": lambda each: each.strongest(),
        "The best family on test": _best,
    }
    policies |= {f"Always {name}": lambda _, name=name: name for name in (*FAMILIES, EXPLICIT)}
    note = (
        f"On the {len(group)} natural episodes that gain {CLEAR_GAIN * 100:.0f} points or more. A pick is right if its "
        f"test recovery reaches {target:g}, or if it abstains and no family's does. Regret is the accuracy given up "
        "against the best family on test, which no user could know, and is never below 0. Cost is what is stored: the "
        "edit or, on abstaining, the demonstrations' keys and values. The share that is right has Wilson's interval."
    )
    columns = {"Right": PERCENT, "Abstentions": WHOLE, "Regret, points": "{:.1f}", "Cost, kB": WHOLE}
    yield Table("The selector", note, columns, {name: row(policy) for name, policy in policies.items()})
