"""The built-in visual task: name a drawn object's colour, or its shape when a cue says so."""

import random

from PIL import Image, ImageDraw

from interv.errors import IntervError
from interv.tasks.example import Example
from interv.tasks.task import Task

COLOURS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (240, 210, 40)}
SHAPES = {"circle": None, "square": 4, "triangle": 3}  # number of sides
CUES = {"colour": "Mode A", "shape": "Mode B"}  # they say nothing of their rule: the demonstrations have to


def scenes(count: int = 450, *, alpha: float = 0.0, seed: int = 0, size: int = 256) -> Task:
    """Pictures of one coloured shape. The cue asks for the shape in a fraction `alpha` of them, else the colour."""
    if not 0 <= alpha <= 1:
        raise IntervError(f"alpha is a fraction from 0 to 1; got {alpha}.")
    rng = random.Random(seed)
    examples = []
    for index in range(count):
        # Taking every pairing in turn keeps colour, shape and cue independent.
        facts = {"colour": list(COLOURS)[index % len(COLOURS)], "shape": list(SHAPES)[index % len(SHAPES)]}
        rule = "shape" if index < round(alpha * count) else "colour"
        examples.append(Example(CUES[rule], facts[rule], _draw(facts["colour"], facts["shape"], size, rng)))
    rng.shuffle(examples)
    return Task(examples, name=f"scenes (α = {alpha:g})")


def _draw(colour: str, shape: str, size: int, rng: random.Random) -> Image.Image:
    image = blank(size, rng)
    radius = rng.uniform(0.2, 0.36) * size
    x, y = (rng.uniform(radius, size - radius) for _ in range(2))
    paint(image, colour, shape, (x, y, radius), rng)
    return image


def blank(size: int, rng: random.Random) -> Image.Image:
    return Image.new("RGB", (size, size), (rng.randint(235, 255),) * 3)


def paint(image: Image.Image, colour: str, shape: str, circle: tuple[float, float, float], rng: random.Random) -> None:
    """Add a shape, in a shade of its colour, that just fits the `circle` (x, y, radius)."""
    x, y, radius = circle
    fill = tuple(channel + rng.randint(-15, 15) for channel in COLOURS[colour])
    if sides := SHAPES[shape]:
        ImageDraw.Draw(image).regular_polygon(circle, sides, fill=fill)
    else:
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=fill)
