"""Short runs on rows that share one prompt, and their exports."""

import json
from functools import cache
from typing import NamedTuple

import pytest

import megatron_opdv
from tests.data.samples import noise
from tests.processes import Forked

# Text that would end a code block, or a string, if it were pasted into one.
PROMPT = 'What\'s the "total"?\n```\n{x} \\n $(y) 七'
SYSTEM_PROMPT = "Be ```brief```."
PIXELS = {"qwen3_vl": 1024, "smolvlm": 1024}


class Trained(NamedTuple):
    run: object
    export: object
    images: list  # of the held-out rows, in order


def train_and_export(folder, model, *flags):
    """Train for two steps on three rows, validate on three others, export, and delete the training rows."""
    images = [folder / f"{index}.png" for index in range(6)]
    lines = []
    for index, image in enumerate(images):
        noise(90 + 20 * index, 70, index).save(image)
        row = {"images": [str(image)], "problem": f"<image>{PROMPT}", "answer": str(index)}
        lines.append(json.dumps(row) + "\n")
    (folder / "train.jsonl").write_text("".join(lines[:3]))
    (folder / "test.jsonl").write_text("".join(lines[3:]))
    data = "--data-path", folder / "train.jsonl", "--valid-data-path", folder / "test.jsonl"
    sizes = "--method=sft", "--train-iters=2", "--global-batch-size=2", "--max-response-length=6"
    Forked("train", "--hf-model", model, "--save", folder / "run", *data, *sizes, *flags).ends()
    (folder / "train.jsonl").unlink()
    return Trained(folder / "run", megatron_opdv.export(folder / "run", folder / "export"), images[3:])


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_model):
    """trained(family) is a run with a pixel limit and a system prompt, and its export."""

    @cache
    def make(family):
        flags = f"--max-pixels={PIXELS[family]}", f"--system-prompt={SYSTEM_PROMPT}"
        return train_and_export(tmp_path_factory.mktemp("trained"), tiny_model(family), *flags)

    return make
