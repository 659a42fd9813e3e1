"""A scene, and the two ways to show one: drawn or described."""

import random
from dataclasses import dataclass

from PIL.Image import Image

from interv.tasks.scenes import blank, paint

ROWS = ("top", "middle", "bottom")
# Both by the number of objects.
COLUMNS = {2: ("left", "right"), 3: ("left", "centre", "right")}
SIZES = {2: ("small", "large"), 3: ("small", "medium", "large")}

_LARGEST = 0.46  # radius, in column widths
_STEP = 0.55  # between the radii of two sizes; above 0.64, a circle would cover more than the next size's triangle
_JITTER = 0.03  # in column widths, so that an object stays inside its column


@dataclass(frozen=True)
class Object:
    colour: str
    shape: str
    column: int  # from the left
    row: int  # from the top
    size: int  # from the smallest


Scene = tuple[Object, ...]  # from left to right; no two objects share a column, a row or a size


def describe(scene: Scene) -> str:
    sizes, columns = SIZES[len(scene)], COLUMNS[len(scene)]
    return ", ".join(f"{ROWS[o.row]} {columns[o.column]} {sizes[o.size]} {o.colour} {o.shape}" for o in scene)


def draw(scene: Scene, size: int, rng: random.Random) -> Image:
    image, width = blank(size, rng), size / len(scene)
    for each in scene:
        centre = (each.column + 0.5) * width, (each.row + 1) * size / (len(ROWS) + 1)
        x, y = (coordinate + rng.uniform(-_JITTER, _JITTER) * width for coordinate in centre)
        radius = _LARGEST * width * _STEP ** (len(scene) - 1 - each.size)
        paint(image, each.colour, each.shape, (x, y, radius), rng)
    return image
