"""The paper's tables 1 to 3: means over episodes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from interv.study.observation import Observation
from interv.study.resampling import Estimate, estimate, mean
from interv.study.table import NUMBER, PERCENT, WHOLE, Table
from interv.theory.results import EXPLICIT
from interv.theory.search import FAMILIES

Group = Sequence[Observation]

_SWEPT = {
    "zero_shot": "Zero-shot",
    EXPLICIT: "Explicit",
    "local_static": "Static",
    "oracle": "Oracle conditional",
    "local_conditional": "Predicted conditional",
    "shuffled": "Shuffled coefficients",
    "random": "Random subspace",
}
_COUNTS = {"Episodes": WHOLE, "With a gain": WHOLE, "Test queries": WHOLE}
_RECOVERY = "Recovery is averaged over the episodes with a gain: 5 points or more on the test queries."


def average(group: Group, value: Callable[[Observation], float | None]) -> Estimate:
    return estimate(mean, [each.cluster for each in group], list(map(value, group)))


def count(number: int, group: Group) -> Estimate:
    return Estimate(number, None, len(group))


def _score(group: Group, run: str, measure: str) -> Estimate:
    """A lone episode has its own interval, over its queries."""
    found = average(group, lambda each: getattr(each.test[run], measure))
    if len(group) == 1 and (own := getattr(group[0].test[run], f"{measure}_interval")):
        return Estimate(found.value, (own[0], own[1]), found.episodes)
    return found


def _counts(group: Group) -> dict[str, Estimate]:
    gaining = sum(each.recovery(EXPLICIT) is not None for each in group)
    numbers = len(group), gaining, sum(each.queries for each in group)
    return {name: count(number, group) for name, number in zip(_COUNTS, numbers, strict=True)}


def _grouped(group: Group, name: Callable[[Observation], str]) -> dict[str, list[Observation]]:
    groups = defaultdict(list)
    for each in group:
        groups[name(each)].append(each)
    return groups


def compactness(observations: Group) -> Table:
    def row(group: Group) -> dict[str, Estimate]:
        return _counts(group) | {
            "Effective rank": average(group, lambda each: each.evidence.effective_rank),
            "Learned reconstruction": average(group, lambda each: each.evidence.reconstruction),
            "Random reconstruction": average(group, lambda each: each.evidence.random_reconstruction),
            "Oracle recovery": _score(group, "oracle", "recovery"),
            "Random recovery": _score(group, "random", "recovery"),
            "With a follow-up": count(sum("local_conditional" in each.followed for each in group), group),
        }

    groups = _grouped(observations, lambda e: e.task if e.alpha is None else f"{e.task}, α = {e.alpha:g}")
    rows = {name: row(group) for name, group in groups.items()}
    columns = dict.fromkeys(next(iter(rows.values())), NUMBER) | _COUNTS
    columns |= {"Effective rank": "{:.1f}", "With a follow-up": WHOLE}
    note = (
        "At the site and contrast of each episode's local conditional edit. Where that edit has a follow-up vector for "
        f"the generated tokens, its oracle and random controls have it too. {_RECOVERY}"
    )
    return Table("Table 1: compactness", note, columns, rows)


def sweeps(observations: Group) -> Iterator[Table]:
    """Two tables for each controlled task."""
    for task, group in _grouped([each for each in observations if each.alpha is not None], lambda e: e.task).items():
        groups = _grouped(group, lambda each: f"α = {each.alpha:g}") | {"Average": group}
        for measure, form, note in (("accuracy", PERCENT, ""), ("recovery", NUMBER, f" {_RECOVERY}")):
            rows = {
                label: {name: _score(part, run, measure) for name, part in groups.items()}
                for run, label in _SWEPT.items()
                if measure == "accuracy" or run not in ("zero_shot", EXPLICIT)
            }
            static, conditional = (sum(name in each.followed for each in group) for name in FAMILIES[:2])
            note = (
                f"Each edit is at one site. In {static} of the {len(group)} episodes the static one has a follow-up "
                f"vector too, and in {conditional} the other four do. Table 1 has the counts.{note}"
            )
            yield Table(f"Table 2: {measure} on {task}", note, dict.fromkeys(groups, form), rows)


def families(observations: Group) -> Table:
    def row(group: Group) -> dict[str, Estimate]:
        baselines = {_SWEPT[run]: _score(group, run, "accuracy") for run in ("zero_shot", EXPLICIT)}
        return _counts(group) | baselines | {family: _score(group, family, "recovery") for family in FAMILIES}

    rows = {name: row(group) for name, group in _grouped(observations, lambda each: each.task).items()}
    columns = _COUNTS | {"Zero-shot": PERCENT, "Explicit": PERCENT} | dict.fromkeys(FAMILIES, NUMBER)
    followed = sum(len(each.followed) for each in observations)
    note = (
        f"The two baselines are accuracies. {_RECOVERY} Of the {len(FAMILIES) * len(observations)} edits, {followed} "
        "have a follow-up vector."
    )
    return Table("Table 3: recovery by family", note, columns, rows)
