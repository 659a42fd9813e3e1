"""A diagnosis in plain words. The terminal and the page share these sentences."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from interv.tasks.metrics import METRICS
from interv.theory.results import EXPLICIT, Diagnosis, Family
from interv.theory.settings import BEST
from interv.theory.statistics import LEAST_GAIN, Accuracy, Interval

FAMILIES = {
    "local_static": "one fixed vector",
    "local_conditional": "a vector predicted from each query",
    "multi_static": "fixed vectors at several sites",
    "multi_conditional": "vectors predicted from each query, at several sites,",
    "routing": "a change to where attention goes",
}
CONTROLS = {
    "oracle": "local_conditional with each query's true coefficients",
    "shuffled": "local_conditional with the coefficients predicted for another query",
    "random": "the oracle's values in a random subspace of the same rank",
    "edit_alone": "{family} without its follow-up",
    "follow_up_alone": "the follow-up without an edit before it",
}
_TIMINGS = {"last": "once, at the last prompt token", "answer": "at the last prompt token and every generated one"}
_CONTRASTS = {"total": "demonstrations less zero-shot", "mapping": "demonstrations less their counterfactuals"}
_LEAST = f"{LEAST_GAIN * 100:.0f} points"
_NOISY = 0.1  # rounding's share of a change
_ALREADY_SOLVED = 0.8  # zero-shot accuracy
_WIDTH = 100


@dataclass(frozen=True)
class Row:
    """A line of the table of test results."""

    name: str
    accuracy: Accuracy
    recovery: str
    recommended: bool
    meaning: str = ""


def headline(diagnosis: Diagnosis) -> str:
    advice, demos = diagnosis.recommendation, f"the {diagnosis.settings.shots} demonstrations"
    if advice.reason == "no_gain" and _needless(diagnosis):
        return f"No edit is recommended: the model does about as well without {demos}."
    if advice.reason == "no_gain":
        return f"No edit is recommended: the model did not learn the task from {demos}."
    if advice.family == EXPLICIT and advice.reason == "rule":
        return f"Keep {demos}: the diagnostics predict that no edit replaces them."
    if advice.family == EXPLICIT:
        return f"Keep {demos}: no edit that was tried replaces them."
    edit = FAMILIES[advice.family].capitalize()
    if diagnosis.families[advice.family].follow_up:
        edit = f"{edit.rstrip(',')}, with a follow-up vector for the rest of the answer,"
    if advice.reason == "most_accurate":
        return f"{edit} came closest to replacing {demos}." if _short(diagnosis) else f"{edit} can replace {demos}."
    if _short(diagnosis):
        claim = f"was predicted to replace {demos}" if advice.reason == "rule" else f"replaced {demos} on validation"
        return f"{edit} {claim}, but the test queries do not confirm it."
    return f"{edit} can replace {demos}."


def _needless(diagnosis: Diagnosis) -> bool:
    return diagnosis.validation_accuracy["zero_shot"].value >= _ALREADY_SOLVED


def _short(diagnosis: Diagnosis) -> bool:
    """Whether the recommended edit misses the target on the test queries, or they cannot tell it from no edit."""
    settings, advice = diagnosis.settings, diagnosis.recommendation
    if advice.recovery is None or advice.recovery_interval is None or advice.recovery_interval[0] <= 0:
        return True
    return advice.recovery < float(type(settings).target if settings.target == BEST else settings.target)


def reasons(diagnosis: Diagnosis) -> list[str]:
    advice, target, validation = diagnosis.recommendation, diagnosis.settings.target, diagnosis.validation_accuracy
    n = validation[EXPLICIT].n
    if advice.reason == "no_gain":
        remedy = "" if _needless(diagnosis) else " Try more shots, another template or a larger model."
        return [
            f"On {n} validation queries it scored {validation[EXPLICIT]} with them and {validation['zero_shot']} "
            f"without. With a gain under {_LEAST} there is nothing to recover.{remedy}"
        ]
    name = diagnosis.strongest if advice.family == EXPLICIT else advice.family
    family = diagnosis.families[name]
    recovered = (
        f"recovered {family.searched_recovery:.2f} of their gain on the {n - diagnosis.confirming_queries} validation "
        f"queries that chose it, and {family.confirmed_recovery:.2f} on the other {diagnosis.confirming_queries}."
    )
    if advice.family == EXPLICIT:
        wanted = "" if target == BEST else f" The target is {target}."
        return [f"The best, {name}, {recovered}{wanted}", _on_the_rule(diagnosis)]
    merit = {
        "most_accurate": "the most accurate family",
        "reached_target": f"the cheapest family confirmed to reach the target of {target}",
        "rule": f"the rule's pick for the target of {target}",
    }[advice.reason]
    return [f"Recommended: {name}, {merit}. It {recovered}", describe(family), _on_the_rule(diagnosis)]


def _on_the_rule(diagnosis: Diagnosis) -> str:
    selection = diagnosis.selection
    if selection.rule != EXPLICIT:
        predicted = selection.predicted[selection.rule]
        return (
            f"From the diagnostics alone, the rule picks {selection.rule} and predicts a recovery of {predicted:.2f}."
        )
    cause = "no candidate is predicted to reach the target" if selection.candidates else "they admit no family"
    return f"From the diagnostics alone, the rule abstains: {cause}."


def describe(family: Family) -> str:
    recipe = family.recipe
    then = f" Its follow-up is added at {family.follow_up.name}, at each generated token." if family.follow_up else ""
    predictor = f", with a {recipe.predictor.replace('mlp', 'two-layer')} predictor" if recipe.predictor else ""
    return (
        f"It is added at {', '.join(site.name for site in recipe.sites)}, {_TIMINGS[recipe.at]}. It comes from the "
        f"{recipe.contrast} contrast ({_CONTRASTS[recipe.contrast]}) at scale {recipe.scale:.2g}{predictor}.{then}"
    )


def caption(diagnosis: Diagnosis) -> str:
    scoring = METRICS[str(diagnosis.settings.scoring)].description
    return f"Test queries: n = {diagnosis.accuracy[EXPLICIT].n}, with 95% intervals. Scored by {scoring}."


def rows(diagnosis: Diagnosis) -> list[Row]:
    chosen = diagnosis.recommendation
    kept = chosen.family == EXPLICIT and chosen.reason != "no_gain"
    return [
        Row("zero-shot", diagnosis.accuracy["zero_shot"], "", False),
        Row(f"{diagnosis.settings.shots} shots", diagnosis.accuracy[EXPLICIT], "", kept),
        *(
            Row(name, family.accuracy, _recovery(family.recovery, family.recovery_interval), name == chosen.family)
            for name, family in diagnosis.families.items()
        ),
    ]


def control_rows(diagnosis: Diagnosis) -> list[Row]:
    family = diagnosis.strongest if diagnosis.intervention is None else diagnosis.recommendation.family
    return [
        Row(
            name,
            each.accuracy,
            _recovery(each.recovery, each.recovery_interval),
            False,
            CONTROLS[name].format(family=family),
        )
        for name, each in diagnosis.controls.items()
    ]


def _recovery(value: float | None, interval: Interval | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.2f} " + (f"({interval[0]:.2f} to {interval[1]:.2f})" if interval else "(unbounded)")


def _on_the_gain(diagnosis: Diagnosis) -> Iterator[str]:
    family, answers = diagnosis.families[diagnosis.strongest], [query.accepted for query in diagnosis.splits.test]
    if diagnosis.recommendation.reason == "no_gain":
        if family.recovery is not None:
            yield f"The test queries disagree: there the demonstrations gain {_LEAST} or more. Use more queries."
        return
    if diagnosis.recommendation.recovery is None:
        yield f"On the test queries the demonstrations gain under {_LEAST}, so recovery is undefined there."
        return
    if family.recovery_interval is None:
        yield "On the test queries the demonstrations' gain cannot be told from 0, so recovery has no bounds."
    ((commonest, count),) = Counter(answer for accepted in answers for answer in accepted).most_common(1)
    if diagnosis.accuracy[EXPLICIT].interval[0] <= count / len(answers):
        yield (
            f"With the demonstrations the model is not clearly better than always answering {commonest!r} "
            f"({count / len(answers):.0%}). They may teach it only the form of an answer."
        )


def _on_the_follow_up(diagnosis: Diagnosis) -> Iterator[str]:
    alone, advice = diagnosis.controls.get("follow_up_alone"), diagnosis.recommendation
    if alone and diagnosis.intervention is not None and alone.accuracy.value >= advice.accuracy.interval[0]:
        yield (
            "The follow-up alone does about as well. The demonstrations mainly show how an answer goes on or ends, "
            "so draw no conclusion from the first edit's site or contrast."
        )


def cautions(diagnosis: Diagnosis) -> list[str]:
    notes = [*_on_the_gain(diagnosis), *_on_the_follow_up(diagnosis)]
    if mismatch := max(map(abs, diagnosis.length_mismatch)):
        notes.append(
            f"The counterfactual prompts differ in length from the real one by up to {mismatch} "
            f"token{'s' * (mismatch > 1)}, so the mapping contrast includes a shift of position."
        )
    floors = [row.noise_floor for row in diagnosis.diagnostics if row.noise_floor is not None]
    if noisy := sum(floor > _NOISY for floor in floors):
        notes.append(
            f"In {diagnosis.environment['dtype']}, rounding is over {_NOISY:.0%} of the change in {noisy} of "
            f"{len(floors)} rows of the diagnostics. Use float32 before you interpret those."
        )
    return notes


def verdict(diagnosis: Diagnosis) -> str:
    def line(row: Row) -> str:
        return f"{'*' if row.recommended else ' '} {row.name:<19}{row.accuracy!s:<21}{row.recovery}".rstrip()

    table = [f"  {'':<19}{'accuracy':<21}recovery", *map(line, rows(diagnosis))]
    table += ["Controls, explained in the report:", *map(line, control_rows(diagnosis))]
    blocks = [
        [f"{diagnosis.task} on {diagnosis.environment['model']}"],
        [headline(diagnosis), *reasons(diagnosis)],
        [caption(diagnosis), *table],
        cautions(diagnosis),
    ]
    return "\n\n".join("\n".join(textwrap.fill(line, _WIDTH) for line in block) for block in blocks if block)
