"""Small files for the data tests."""

import io
import json
from functools import partial

import numpy as np
from hypothesis import HealthCheck, settings
from PIL import Image

from megatron_opdv.cli import main
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.survey import views_at
from megatron_opdv.data.views import opd_v_views

GOOD = {"images": ["a.png"], "problem": "<image>\nWhy?", "bbox": [10, 20, 50, 50], "answer": "A"}
DEFAULT_VIEWS = views_at(1, partial(opd_v_views, Settings.without_run()))


def check(*arguments):
    """Run `opdv data check` with these arguments, and return its exit status."""
    return main(["data", "check", *map(str, arguments)])


def seeded(examples):
    """Return Hypothesis settings that try the same `examples` inputs on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def noise(width, height, seed=0):
    """Return a random RGB image. No pixel is black or white, so masks and padding can be told from it."""
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(30, 226, (height, width, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    """Return the bytes of the image as a file of this format."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_jsonl(path, records):
    """Write the records as JSON lines, and return `path`."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
