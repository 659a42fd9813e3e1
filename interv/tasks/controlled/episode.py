"""`controlled`, and the episode that it returns."""

import random
from dataclasses import dataclass
from numbers import Integral, Real

from interv.errors import IntervError
from interv.tasks.controlled.demos import allot, sample_demos
from interv.tasks.controlled.rules import LIBRARY_SIZES, Rule, sample_library
from interv.tasks.controlled.sampling import Case, World, sample_queries
from interv.tasks.controlled.scene import COLUMNS, Scene, describe, draw
from interv.tasks.example import Example
from interv.tasks.scenes import COLOURS, SHAPES
from interv.tasks.splits import NAMES, SMALLEST, Splits

SYMBOLS = "BCDEFGHJKLMNPRSTUVWXYZ"  # without the default prompt's Q and A, and the words I and O
_LOOK = "Describe this image in one word."  # a bare cue never refers to the picture
_SMALLEST_PICTURE = 128  # pixels; below it the smallest object loses its shape


@dataclass(frozen=True, repr=False)
class ControlledEpisode(Splits):
    """Ready splits, and what was sampled to make them."""

    name: str
    alpha: float
    rules: tuple[Rule, ...]  # the shared rule, then the rule of each selector
    permutation: dict[str, str]  # from a rule's answer to the output; with answers as words, to itself
    cues: dict[str, Rule]  # an input ends with one of these

    def rule_of(self, example: Example) -> Rule:
        for cue, rule in self.cues.items():
            if example.input.endswith(cue):
                return rule
        raise IntervError(f"{example.where} has none of this episode's cues. Pass one of the episode's examples.")

    def __repr__(self) -> str:
        sizes = f"{len(self.demos)} shots, {len(self.test)} queries a split"
        return f"ControlledEpisode({self.name!r}, {sizes}, rules: {'; '.join(map(str, self.rules))})"


def controlled(
    alpha: float,
    *,
    seed: int = 0,
    shots: int = 16,
    queries: int = 100,
    answers: str = "words",
    scenes: str = "drawn",
    objects: int = 2,
    rules: int = 3,
    size: int = 256,
) -> ControlledEpisode:
    """An episode in which a share `alpha` of the examples select their own rule, and the rest share one.

    Args:
        seed: fixes the rules, the permutation and the queries' scenes, whatever `alpha` is.
        queries: in each of the four splits.
        answers: "words", or "symbols" for the episode's own assignment of letters to them.
        scenes: "drawn" as pictures, or "described" in the input.
        objects: in a scene, 2 or 3.
        rules: in the library, from 2 to 4, counting the shared one.
        size: of a picture, in pixels.
    """
    if not isinstance(alpha, Real) or not 0 <= alpha <= 1:
        raise IntervError(f"alpha is a fraction from 0 to 1; got {alpha!r}.")
    for name, number, least in (
        ("seed", seed, 0),
        ("shots", shots, 2),
        ("queries", queries, SMALLEST),
        ("objects", objects, min(COLUMNS)),
        ("rules", rules, min(LIBRARY_SIZES)),
        ("size", size, _SMALLEST_PICTURE),
    ):
        if not isinstance(number, Integral) or number < least:
            raise IntervError(f"{name} is a whole number from {least}; got {number!r}.")
    for name, choice, choices in (
        ("answers", answers, ("words", "symbols")),
        ("scenes", scenes, ("drawn", "described")),
        ("objects", objects, tuple(COLUMNS)),
        ("rules", rules, tuple(LIBRARY_SIZES)),
    ):
        if choice not in choices:
            raise IntervError(f"{name}={choice!r} is not offered. Use one of: {', '.join(map(repr, choices))}.")

    def stream(purpose: object) -> random.Random:
        """One for each purpose, so that an option changes only what it names."""
        return random.Random(f"{seed} {purpose}")

    # As many colours as shapes, so that every rule has the same chance level.
    values = {"colour": stream("colours").sample(list(COLOURS), len(SHAPES)), "shape": list(SHAPES)}
    world = World(sample_library(rules, stream("rules")), values, objects)
    words = [word for each in values.values() for word in each]
    outputs = words if answers == "words" else stream("symbols").sample(SYMBOLS, len(words))
    permutation = dict(zip(words, outputs, strict=True))

    counts = allot(world, alpha, shots)
    used: set[Scene] = set()
    parts = [sample_queries(world, alpha, queries, used, stream(name)) for name in NAMES]
    parts.insert(0, sample_demos(world, counts, used, stream("demos")))

    def example(case: Case) -> Example:
        cue, scene = case
        output = permutation[world.library[cue.index].answer(scene)]
        if scenes == "described":
            return Example(f"{describe(scene)}. {cue}", output)
        return Example(f"{_LOOK} {cue}", output, draw(scene, size, stream(describe(scene))))

    cues = [world.cue(turn, gate=gate) for gate in (False, True) for turn in range(rules - 1)]
    return ControlledEpisode(
        **{name: list(map(example, part)) for name, part in zip(("demos", *NAMES), parts, strict=True)},
        name=f"controlled (α = {alpha:g}, seed {seed}, {scenes}, {answers})",
        alpha=alpha,
        rules=world.library,
        permutation=permutation,
        cues={str(cue): world.library[cue.index] for cue in cues},
    )
