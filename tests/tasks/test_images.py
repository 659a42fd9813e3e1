import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import interv as iv
from interv.tasks.images import content_key, open_image
from interv.tasks.scenes import COLOURS, CUES


def opened(image):
    return open_image(iv.Example("", "x", image, source="row 4"))


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert opened(tmp_path / "a.jpg").size == (4, 8)


@pytest.mark.parametrize(
    ("mode", "colour", "seen"), [("RGBA", (9, 9, 9, 0), 255), ("LA", (9, 0), 255), ("L", 9, 9), ("I;16", 2**15, 128)]
)
def test_every_mode_looks_as_in_a_viewer(tmp_path, mode, colour, seen):
    Image.new(mode, (2, 2), colour).save(tmp_path / "a.png")
    assert opened(tmp_path / "a.png").getpixel((0, 0)) == (seen,) * 3


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_a_broken_image_names_its_row(tmp_path, kept):
    iv.scenes(1)[0].image.save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(iv.IntervError, match="row 4: the image cannot be read"):
        opened(path)


def test_keys_follow_content():
    images = [Image.new("L", size, grey) for size, grey in [((2, 3), 0), ((2, 3), 0), ((3, 2), 0), ((2, 3), 1)]]
    keys = [content_key(iv.Example("", "x", image)) for image in images]
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.parametrize("alpha", [0, 0.25, 1])
def test_scenes_are_labelled_with_what_they_show(alpha):
    task = iv.scenes(48, alpha=alpha, size=96)
    for example in task:
        pixels = np.asarray(example.image).astype(int)
        drawn = np.ptp(pixels, axis=2) > 30
        colour = min(COLOURS, key=lambda name: np.abs(pixels[drawn][0] - COLOURS[name]).sum())
        filled = drawn.sum() / (drawn.any(axis=0).sum() * drawn.any(axis=1).sum())
        shape = "square" if filled > 0.9 else "circle" if filled > 0.65 else "triangle"
        assert example.output == {CUES["colour"]: colour, CUES["shape"]: shape}[example.input]
    assert sum(example.input == CUES["shape"] for example in task) == 48 * alpha


def test_scenes_are_balanced_distinct_and_seeded():
    def keys(seed, global_seed):
        random.seed(global_seed)
        return list(map(content_key, iv.scenes(24, seed=seed, size=32)))

    assert keys(0, 1) == keys(0, 2)
    assert len({*keys(0, 1), *keys(1, 1)}) == 48
    assert Counter(example.output for example in iv.scenes(24, size=32)) == dict.fromkeys(COLOURS, 6)
    with pytest.raises(iv.IntervError, match="alpha"):
        iv.scenes(alpha=50)
