"""Which images count as the same, so that none is both trained on and held out.

An image has one or two keys, and two images are the same if they share one. Runs store keys, so the way
they are computed is part of a stored format.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence

from PIL.Image import Image

type Keys = Sequence[str]

# Roboflow names each augmented copy of `photo.jpg` as `photo_jpg.rf.HASH.jpg`.
_ROBOFLOW_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9A-Za-z]+\.\w+$")


def image_keys(image: Image, name: str = "") -> list[str]:
    """Return the hashes that identify a decoded image: its original photo's if known, then its pixels'.

    Args:
        image: As `load_image` gives it, so that equal pixels have one key in any file format.
        name: Its file's name or path, by which Roboflow's copies of one photo are known.
    """
    pixel_key = make_key(f"pixels {image.width} x {image.height}", image.tobytes())
    return [*original_keys(name), pixel_key]


def original_keys(name: str) -> list[str]:
    """Return the key of the photo that Roboflow made this file from, or no key for any other name."""
    match = _ROBOFLOW_NAME.search(name)
    if match is None:
        return []
    photo_name = match[1].encode(errors="surrogatepass")
    return [make_key("original", photo_name)]


def make_key(kind: str, content: bytes) -> str:
    """Return 16 hexadecimal digits that stand for `content`. Keys of different kinds never match."""
    digest = hashlib.sha256(kind.encode() + b"\0")
    digest.update(content)
    return digest.hexdigest()[:16]


def group_by_keys(items: Iterable[Keys]) -> list[int]:
    """Group the items that share a key, directly or through other items.

    Args:
        items: The keys of each photo or row.

    Returns:
        For each item, the index of the first item of its group.
    """
    parents: list[int] = []  # a union-find forest, in which each root is its group's first item
    first_with_key: dict[str, int] = {}

    def find_root(index: int) -> int:
        """Return the first item of the group that the item at `index` is in so far."""
        while parents[index] != index:
            parents[index] = parents[parents[index]]  # shortens the path for next time
            index = parents[index]
        return index

    for index, keys in enumerate(items):
        parents.append(index)
        for key in keys:
            first = first_with_key.setdefault(key, index)
            roots = (find_root(index), find_root(first))
            parents[max(roots)] = min(roots)
    return [find_root(index) for index in range(len(parents))]


def split_position(key: str) -> float:
    """Map a hexadecimal key to a number from 0 to 1. --split holds out the keys with the lowest numbers."""
    return int(key, 16) / 16 ** len(key)
