"""Demonstrations and four disjoint sets of queries."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.images import content_key
from interv.tasks.task import Task

NAMES = ("estimation", "predictor", "validation", "test")
SMALLEST = 5  # independent queries in a split


@dataclass(frozen=True, repr=False)
class Splits:
    demos: list[Example]
    estimation: list[Example]  # gives each change's mean and basis
    predictor: list[Example]  # trains the coefficient predictor
    validation: list[Example]  # makes every choice
    test: list[Example]  # is only reported

    @property
    def queries(self) -> list[Example]:
        return [example for name in NAMES for example in getattr(self, name)]

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}={len(getattr(self, name))}' for name in ('demos', *NAMES))})"


def group_key(example: Example) -> Hashable:
    """Equal for examples that share an image or, having none, their input."""
    return _cheap_key(example) if example.image is None else content_key(example)


def _cheap_key(example: Example) -> Hashable:
    if example.image is None:
        return " ".join(example.input.casefold().split())
    return example.image_handle


def split(
    examples: Sequence[Example],
    *,
    shots: int = 16,
    queries: int = 100,
    seed: int = 0,
    demos: Sequence[Example] | None = None,
) -> Splits:
    """Draw `shots` demonstrations, unless `demos` are given, and up to `queries` queries for each split."""
    shots = shots if demos is None else len(demos)
    if shots < 2 or queries < SMALLEST:
        raise IntervError(f"Use at least 2 shots and {SMALLEST} queries a split; got {shots} and {queries}.")
    _check_outputs(examples, demos or ())
    rng = random.Random(seed)
    by_key = defaultdict(list)
    for example in examples:
        by_key[_cheap_key(example)].append(example)
    groups = list(by_key.values())
    rng.shuffle(groups)

    chosen = _draw_demos(groups, shots, rng) if demos is None else list(demos)
    seen = {group_key(demo) for demo in chosen}
    parts: list[list[Example]] = [[] for _ in NAMES]
    counts = [0] * len(NAMES)
    for group in groups:
        open_parts = [index for index in reversed(range(len(NAMES))) if len(parts[index]) < queries]
        if not open_parts:
            break
        # Only drawn images are hashed, so a second copy of a file is left out rather than joined to the first.
        if (key := group_key(group[0])) not in seen:
            seen.add(key)
            index = min(open_parts, key=counts.__getitem__)
            counts[index] += 1
            room = queries - len(parts[index]) - max(0, SMALLEST - counts[index])
            parts[index] += rng.sample(group, min(room, len(group)))
    if len(chosen) < shots or min(counts) < SMALLEST:
        raise IntervError(
            f"Too few examples: {shots} shots and four splits of {SMALLEST} need at least "
            f"{shots + len(NAMES) * SMALLEST} with distinct inputs or images, and there are {len(seen)}. "
            "Add examples or use fewer shots."
        )
    return Splits(chosen, *parts)


def halves(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Two parts that share no image or input. Groups are dealt in turn, so a sorted split still divides evenly."""
    groups = defaultdict(list)
    for example in examples:
        groups[group_key(example)].append(example)
    first, second = ([example for group in [*groups.values()][start::2] for example in group] for start in (0, 1))
    return first, second


def checked_splits(splits: Splits) -> Splits:
    """A plain copy of splits that were made elsewhere. Raises unless they keep the promises of `split`."""
    parts = {name: list(Task(getattr(splits, name))) for name in ("demos", *NAMES)}
    if len(parts["demos"]) < 2:
        raise IntervError(f"Use at least 2 demonstrations; these splits have {len(parts['demos'])}.")
    homes: dict[Hashable, str] = {}
    for name, part in parts.items():
        before = len(homes)
        for example in part:
            if (home := homes.setdefault(group_key(example), name)) != name:
                shared = "input" if example.image is None else "image"
                raise IntervError(
                    f"The splits overlap: {example.where} is in {name}, and its {shared} is in {home} too. "
                    "Keep it in one of them, or let iv.split draw the splits."
                )
        if name != "demos" and (distinct := len(homes) - before) < SMALLEST:
            raise IntervError(
                f"The {name} split has {distinct} distinct inputs or images, and needs {SMALLEST}. Add examples to it."
            )
    checked = Splits(**parts)
    _check_outputs(checked.queries, checked.demos)
    return checked


def _check_outputs(examples: Sequence[Example], demos: Sequence[Example]) -> None:
    for example in (*examples, *demos):
        if not example.output.strip():
            raise IntervError(f"{example.where} has an empty output. Fill it in or remove the example.")
        if example.options and example.output not in example.options:
            raise IntervError(f"{example.where}: the output {example.output!r} is not among its options. Add it.")
    if len(examples) > 1 and len({example.output for example in examples}) == 1:
        raise IntervError(
            f"The task has a single distinct output, {examples[0].output!r}, so there is no mapping to learn. "
            "Add examples with another output, or check which column is the output."
        )


def _draw_demos(groups: list[list[Example]], shots: int, rng: random.Random) -> list[Example]:
    """One example from each of `shots` groups. If the outputs are few enough all appear, and otherwise two do."""
    outputs = {example.output for group in groups for example in group}
    wanted = len(outputs) if len(outputs) <= shots else 2
    by_output: dict[str, Example] = {}
    used = set()
    for index, group in enumerate(groups):
        if len(by_output) < wanted and (new := [example for example in group if example.output not in by_output]):
            example = rng.choice(new)
            by_output[example.output] = example
            used.add(index)
    rest = [group for index, group in enumerate(groups) if index not in used][: shots - len(used)]
    demos = [*by_output.values(), *map(rng.choice, rest)]
    rng.shuffle(demos)
    return demos
