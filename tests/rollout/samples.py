import json

import numpy as np
from PIL import Image

from megatron_opdv.data.types import View


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def question(seed=0):
    return View("Look: <image>\nWhat is it? ", (noise(211, 150, seed),))


def write_rows(folder, count=8):
    folder.mkdir(exist_ok=True)
    lines = []
    for index in range(count):
        noise(96, 80, index).save(folder / f"{index}.png")
        row = {"images": [f"{index}.png"], "problem": f"<image>\nQuestion {index}?", "bbox": [8, 8, 40, 36]}
        lines.append(json.dumps(row) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    return folder / "train.jsonl"
