import json

import numpy as np
from PIL import Image

from megatron_opdv.data.types import View
from tests.processes import Forked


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


SMALL = ["--global-batch-size", "2", "--rollouts-per-prompt", "4", "--max-response-length", "8"]
SMALL += ["--lr", "1e-2", "--lr-warmup-iters", "0", "--train-iters", "4"]


def start_training(model, url, folder, *flags, processes=1):
    """A short run with large updates into folder/run."""
    places = "--hf-model", model, "--data-path", write_rows(folder / "data"), "--save", folder / "run"
    return Forked(*places, "--rollout-url", url, *SMALL, *flags, ranks=processes)


def train(*words, **more):
    return start_training(*words, **more).result()


def metrics(folder, key):
    path = folder / "run/metrics.jsonl"
    return [json.loads(line)[key] for line in path.read_text().splitlines()] if path.exists() else []
