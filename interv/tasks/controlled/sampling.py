"""Scenes that never repeat, with their answers balanced."""

import random
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from interv.errors import IntervError
from interv.tasks.controlled.rules import Cue, Rule
from interv.tasks.controlled.scene import ROWS, Object, Scene

_ATTEMPTS = 2000  # draws in search of an unused scene

Case = tuple[Cue, Scene]


@dataclass(frozen=True)
class World:
    """What an episode keeps at every α."""

    library: tuple[Rule, ...]
    values: Mapping[str, Sequence[str]]  # of each attribute
    objects: int

    def cue(self, turn: int, *, gate: bool) -> Cue:
        """Selectors are taken in turn."""
        return Cue(gate, 1 + turn % (len(self.library) - 1))

    def scene(self, answers: Mapping[Rule, str], used: Container[Scene], rng: random.Random) -> Scene:
        """Uniform among the unused scenes in which the rules give these answers."""
        for _ in range(_ATTEMPTS):
            rows, sizes = rng.sample(range(len(ROWS)), self.objects), rng.sample(range(self.objects), self.objects)
            scene = tuple(
                Object(rng.choice(self.values["colour"]), rng.choice(self.values["shape"]), column, row, size)
                for column, (row, size) in enumerate(zip(rows, sizes, strict=True))
            )
            for rule, answer in answers.items():
                scene = rule.imposed(scene, answer)
            if scene not in used:
                return scene
        fix = ", or objects=3" if self.objects < 3 else ""
        raise IntervError(f"There are too few distinct scenes of {self.objects} objects. Use fewer queries{fix}.")


def sample_queries(world: World, alpha: float, count: int, used: set[Scene], rng: random.Random) -> list[Case]:
    """One split, whose scenes are added to `used`. They and their order do not depend on α.

    Gates open from the front of a list, in which any tail is balanced for the shared rule and any head for the others.
    """
    shared = world.library[0]
    answers = {rule: _rounds(world.values[rule.attribute], count, rng) for rule in world.library}
    answers[shared].reverse()
    cases = []
    for turn in range(count):
        cue = world.cue(turn, gate=turn < round(alpha * count))
        selected = world.library[cue.selector]
        wanted = {shared: answers[shared][turn], selected: answers[selected][turn // (len(world.library) - 1)]}
        scene = world.scene(wanted, used, rng)
        used.add(scene)
        cases.append((cue, scene))
    rng.shuffle(cases)
    return cases


def _rounds(values: Sequence[str], count: int, rng: random.Random) -> list[str]:
    """Every value once, in a new order each round."""
    return [value for _ in range(0, count, len(values)) for value in rng.sample(values, len(values))][:count]
