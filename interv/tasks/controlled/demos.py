"""Demonstrations that show every rule and answer in use, and that no other rules explain."""

import random
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import cycle, islice

from interv.errors import IntervError
from interv.tasks.controlled.rules import ALL_RULES, Cue, Rule
from interv.tasks.controlled.sampling import Case, World
from interv.tasks.controlled.scene import Scene

_ATTEMPTS = 2000  # redraws in search of demonstrations that identify their rules


def allot(world: World, alpha: float, shots: int) -> dict[Rule, int]:
    """How many demonstrations each rule in use gets. Selected rules share evenly, once every answer has one."""
    shared, *selectable = world.library
    opened = round(alpha * shots)
    counts = ({shared: shots - opened} if alpha < 1 else {}) | dict.fromkeys(selectable if alpha else (), 0)

    def covered(rule: Rule) -> bool:
        alike = sum(count for other, count in counts.items() if other.attribute == rule.attribute)
        return alike >= len(world.values[rule.attribute])

    for _ in range(opened):
        counts[min(selectable, key=lambda rule: (counts[rule] > 0, covered(rule), counts[rule]))] += 1
    if not all(count and covered(rule) for rule, count in counts.items()):
        raise IntervError(
            f"At α = {alpha:g}, {shots} shots leave {shots - opened} for the shared rule and {opened} for the "
            "selected ones, too few to show every rule and every answer. Use more shots, or another α."
        )
    return counts


def sample_demos(world: World, counts: Mapping[Rule, int], used: Set[Scene], rng: random.Random) -> list[Case]:
    dealt = {attribute: cycle(rng.sample(values, len(values))) for attribute, values in world.values.items()}
    answers = {rule: rng.sample(list(islice(dealt[rule.attribute], count)), count) for rule, count in counts.items()}
    taken = set(used)
    shown: dict[Rule, list[Scene]] = {rule: [] for rule in counts}
    doubtful = list(counts)
    for _ in range(_ATTEMPTS):
        for rule in doubtful:
            taken.difference_update(shown[rule])
            shown[rule] = []
            for answer in answers[rule]:
                shown[rule].append(world.scene({rule: answer}, taken, rng))
                taken.add(shown[rule][-1])
        if not (doubtful := _doubtful(shown, world.library)):
            cases = [
                (Cue(True, index) if (index := world.library.index(rule)) else world.cue(turn, gate=False), scene)
                for rule, scenes in shown.items()
                for turn, scene in enumerate(scenes)
            ]
            rng.shuffle(cases)
            return cases
    raise IntervError(f"{len(taken) - len(used)} demonstrations cannot tell the rules apart. Use more shots.")


def _doubtful(shown: Mapping[Rule, Sequence[Scene]], library: Sequence[Rule]) -> list[Rule]:
    """The rules that some other reading of the demonstrations replaces.

    A reading gives each cue a rule whose answers match the outputs one to one. That is all that can be asked of a
    reader who sees symbols, and what settles the rules for symbols settles them for words.
    """

    def readings(rules: Sequence[Rule], pairs: set[tuple[str, str]]) -> Iterator[tuple[Rule, ...]]:
        if not rules:
            yield ()
            return
        rule, *rest = rules
        # A lone scene cannot separate relations: its object has a place in each of them.
        for rival in ALL_RULES if len(shown[rule]) > 1 else library:
            joined = pairs | {(rival.answer(scene), rule.answer(scene)) for scene in shown[rule]}
            if all(len(set(side)) == len(joined) for side in zip(*joined, strict=True)):
                yield from ((rival, *others) for others in readings(rest, joined))

    found = list(readings(list(shown), set()))
    return [rule for place, rule in enumerate(shown) if any(reading[place] != rule for reading in found)]
