"""Qwen2.5-VL on the fake GPU: the estimate against the peak of a step's tensors."""

from dataclasses import replace

import pytest

from megatron_opdv.verify.cases import random_responses, write_case
from megatron_opdv.verify.random_models import write_random_model
from tests.gpu.launcher import on_fake_gpu, without_gpu
from tests.gpu.test_memory import assert_estimate_bounds_peak
from tests.gpu.test_step import NARROW

pytestmark = [without_gpu, pytest.mark.slow]

SIZE = replace(NARROW, heads=6, ffn=512, vision_ffn=88)  # the 3B model's proportions of MLP to width
WAYS = {
    "full": "",
    "encoder": "--vision-encoder=trained",
    "lora": "--lora-rank=2 --recompute-granularity=full",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One step of each of WAYS."""
    root = tmp_path_factory.mktemp("windowed")
    model = write_random_model(root / "model", "qwen2_5_vl", tied=True, size=SIZE)
    rows = [("<image>?", [(192, 160)], [(48, 48)])]
    case = write_case(root, model, rows, [{0: random_responses([24] * 8, 0)}])
    shared = ["--bf16", "--max-response-length=24", "--max-tokens-per-pack=512", "--global-batch-size=1"]
    commands = {way: [*case.flags(root / way), *shared, *flags.split()] for way, flags in WAYS.items()}
    return on_fake_gpu(root, commands)


@pytest.mark.parametrize("way", WAYS)
def test_the_estimate_is_at_most_15_percent_above_the_peak(results, way):
    assert_estimate_bounds_peak(way, results[way])
