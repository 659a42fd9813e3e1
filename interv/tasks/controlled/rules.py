"""Rules, an episode's library of them, and the cues that say which one applies."""

import random
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from interv.tasks.controlled.scene import Object, Scene

ATTRIBUTES = ("colour", "shape")
RELATIONS = {"column": ("leftmost", "rightmost"), "row": ("highest", "lowest"), "size": ("smallest", "largest")}
_GATES = ("Shut", "Open")
_SELECTORS = ("cat", "river", "piano")  # small models tell unrelated words apart far better than numbers
_PICKS = {
    pick: (end, attrgetter(relation))
    for relation, picks in RELATIONS.items()
    for end, pick in zip((min, max), picks, strict=True)
}


@dataclass(frozen=True)
class Rule:
    """Pick one object by its relation to the others, and name one of its attributes."""

    attribute: str
    pick: str

    def subject(self, scene: Scene) -> Object:
        end, key = _PICKS[self.pick]
        return end(scene, key=key)

    def answer(self, scene: Scene) -> str:
        return getattr(self.subject(scene), self.attribute)

    def imposed(self, scene: Scene, answer: str) -> Scene:
        """The scene, with the one change that makes this its answer."""
        subject = self.subject(scene)
        change: dict[str, Any] = {self.attribute: answer}
        return tuple(replace(each, **change) if each is subject else each for each in scene)

    def __str__(self) -> str:
        return f"{self.attribute} of the {self.pick} object"


ALL_RULES = tuple(Rule(attribute, pick) for attribute in ATTRIBUTES for pick in _PICKS)
LIBRARY_SIZES = range(2, 2 * len(ATTRIBUTES) + 1)


def sample_library(count: int, rng: random.Random) -> tuple[Rule, ...]:
    """The shared rule, then those that the selector chooses from.

    Rules for one attribute take opposite ends of one relation. They never read the same object, so any two rules'
    answers are independent, and a wrong rule scores no better than chance.
    """
    pairs = [
        [Rule(attribute, pick) for pick in rng.sample(rng.choice(list(RELATIONS.values())), 2)]
        for attribute in rng.sample(ATTRIBUTES, len(ATTRIBUTES))
    ]
    shared, *selectable = [pair[end] for end in range(2) for pair in pairs][:count]
    rng.shuffle(selectable)
    return (shared, *selectable)


@dataclass(frozen=True)
class Cue:
    """Both parts are always written, so a prompt's format is the same at every α. Neither hints at its rule."""

    gate: bool
    selector: int  # from 1

    @property
    def index(self) -> int:
        """Of the rule that applies, in the library."""
        return self.selector if self.gate else 0

    def __str__(self) -> str:
        return f"{_GATES[self.gate]} {_SELECTORS[self.selector - 1]}"
