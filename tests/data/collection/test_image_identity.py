"""Which images count as the same."""

import random

import numpy as np
from PIL import Image

from megatron_opdv.data.collection.image_identity import group_by_keys, image_keys, original_keys
from megatron_opdv.data.images import load_image


def noise(seed, height=12, width=16):
    """Return a random RGB image."""
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), dtype=np.uint8))


def test_equal_pixels_are_one_image_in_any_format(tmp_path):
    noise(0).save(tmp_path / "a.jpg")
    Image.open(tmp_path / "a.jpg").save(tmp_path / "b.png")
    Image.open(tmp_path / "a.jpg").convert("RGBA").save(tmp_path / "c.tiff")
    keys = {tuple(image_keys(load_image(path), path.name)) for path in tmp_path.iterdir()}
    assert len(keys) == 1


def test_one_pixel_or_the_shape_makes_another_image():
    changed = noise(0)
    changed.putpixel((15, 11), (1, 2, 3))
    reshaped = Image.frombytes("RGB", (12, 16), noise(0).tobytes())
    assert group_by_keys(image_keys(image) for image in (noise(0), changed, reshaped)) == [0, 1, 2]


def test_roboflows_copies_and_equal_pixels_link_up():
    photos = [
        (noise(0), "train/a_jpg.rf.0a1b.jpg"),
        (noise(1), "b_jpg.rf.2c3d.jpg"),
        (noise(2), "valid/a_jpg.rf.4e5f.jpg"),
        (noise(2), "c_jpg.rf.6a7b.jpg"),
        (noise(3), "c_jpg.rf.8c9d.jpg"),
    ]
    assert group_by_keys(image_keys(*photo) for photo in photos) == [0, 1, 0, 0, 0]
    assert original_keys("set.rf.v2/photo.jpg") == []


def test_groups_are_the_connected_components():
    generator = random.Random(0)
    for _ in range(50):
        items = [set(generator.sample("abcdefghijklmnopqrst", generator.randint(0, 2))) for _ in range(12)]
        linked = np.array([[bool(one & other) for other in items] for one in items]) | np.eye(12, dtype=bool)
        reachable = np.linalg.matrix_power(linked, 12)
        assert group_by_keys(map(sorted, items)) == reachable.argmax(axis=1).tolist()
