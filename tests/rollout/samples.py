"""Small images, rows and training runs for the tests of rollouts."""

import json

import numpy as np
from PIL import Image

from megatron_opdv.data.types import View
from tests.processes import Forked

SMALL = [
    *("--global-batch-size", "2"),
    *("--rollouts-per-prompt", "4"),
    *("--max-response-length", "8"),
    *("--lr", "1e-2"),
    *("--lr-warmup-iters", "0"),
    *("--train-iters", "4"),
]


def noise(width, height, seed=0):
    """Return an RGB image of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def question(seed=0):
    """Return a view with one image between two pieces of text."""
    return View("Look: <image>\nWhat is it? ", (noise(211, 150, seed),))


def write_rows(folder, count=8):
    """Write rows with an image and a box, and no answer. Return the path of their file."""
    folder.mkdir(exist_ok=True)
    lines = []
    for index in range(count):
        noise(96, 80, index).save(folder / f"{index}.png")
        row = {"images": [f"{index}.png"], "problem": f"<image>\nQuestion {index}?", "bbox": [8, 8, 40, 36]}
        lines.append(json.dumps(row) + "\n")
    path = folder / "train.jsonl"
    path.write_text("".join(lines))
    return path


def path_flags(model, folder):
    """Write rows into folder/data, and return the flags that train `model` on them into folder/run."""
    rows = write_rows(folder / "data")
    return ["--hf-model", model, "--data-path", rows, "--save", folder / "run"]


def start_training(model, url, folder, *flags, processes=1):
    """Start a short run with large updates into folder/run, against the server at `url`."""
    return Forked(*path_flags(model, folder), "--rollout-url", url, *SMALL, *flags, ranks=processes)


def train(model, url, folder, *flags, processes=1):
    """Like `start_training`, but wait for the run. Return its exit status and its output."""
    return start_training(model, url, folder, *flags, processes=processes).result()


def metrics(folder, key):
    """Return one metric of the run in folder/run, for each step so far."""
    path = folder / "run/metrics.jsonl"
    if not path.exists():
        return []
    return [json.loads(line)[key] for line in path.read_text().splitlines()]
