"""Opening examples' images, and naming them by content."""

import hashlib
from pathlib import Path

from PIL import Image, ImageOps

from interv.errors import IntervError
from interv.tasks.example import Example

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp", ".avif", ".jfif", ".heic", ".heif"}


def open_image(example: Example) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white where it is transparent."""
    assert example.image is not None
    try:
        if isinstance(example.image, str | Path):
            with Image.open(example.image) as file:
                image = ImageOps.exif_transpose(file)
        elif isinstance(given := example.image() if callable(example.image) else example.image, Image.Image):
            image = ImageOps.exif_transpose(given)
        else:
            raise ValueError(f"its source gave {type(given).__name__}")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise _unreadable(example, error) from error
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def content_key(example: Example) -> str:
    """Equal for copies of one image."""
    if (file := example.image_file) is None:
        image = open_image(example)
        return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise _unreadable(example, error) from error


def _unreadable(example: Example, error: Exception) -> IntervError:
    return IntervError(
        f"{example.where}: the image cannot be read ({error}). Save it as PNG or JPEG, or remove the example."
    )
