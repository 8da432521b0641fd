"""Fixtures for all tests: small random models, a few rows, and the flags of a short run."""

import json
import os
from functools import cache

import numpy as np
import pytest
from PIL import Image

os.environ.setdefault("OMP_NUM_THREADS", "1")

FAMILIES = ("smolvlm", "qwen3_vl", "qwen3_5")
FURTHER_FAMILIES = ("qwen2_5_vl", "gemma3", "gemma4", "gemma4_unified")  # only chosen tests run on these
EXPERT_FAMILIES = ("qwen3_vl_moe", "qwen3_5_moe")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, tied=False, wide=False) is the folder of a small random Hugging Face model."""

    @cache
    def make(family, tied=False, wide=False):
        from megatron_opdv.verify.random_models import TEACHER_SIZE, write_random_model

        size = TEACHER_SIZE if wide else None
        return write_random_model(tmp_path_factory.mktemp(family), family, tied, size=size)

    return make


@pytest.fixture(params=FAMILIES)
def family(request):
    """Runs a test once for each family without experts."""
    return request.param


def write_rows(folder, seed):
    """Write five rows, each with a noise image of its own width, and return their file."""
    generator = np.random.default_rng(seed)
    lines = []
    for index in range(5):
        image = folder / f"{index}.png"
        pixels = generator.integers(0, 256, (40, 30 + 8 * index, 3), np.uint8)
        Image.fromarray(pixels).save(image)
        row = {
            "images": [str(image)],
            "problem": "<image>What?",
            "bbox": [2, 3, 22, 19],
            "answer": str(index),
        }
        lines.append(json.dumps(row) + "\n")
    path = folder / "rows.jsonl"
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Five rows with boxes, so that steps of two cross an epoch's end."""
    return write_rows(tmp_path_factory.mktemp("rows"), seed=0)


@pytest.fixture(scope="session")
def held_out_rows(tmp_path_factory):
    """The same questions and answers as `rows`, on other images."""
    return write_rows(tmp_path_factory.mktemp("held_out_rows"), seed=1)


@pytest.fixture(scope="session")
def flags(tiny_model, rows):
    """flags(folder, ...) trains for six steps with the embedded engine. Later flags win."""

    def make(folder, *more):
        sizes = "--train-iters=6 --global-batch-size=2 --max-response-length=5 --lr=3e-3 --lr-warmup-iters=2"
        paths = f"--hf-model={tiny_model('qwen3_vl', True)}", f"--data-path={rows}", f"--save={folder}"
        return [*paths, *sizes.split(), *map(str, more)]

    return make
