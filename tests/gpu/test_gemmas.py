"""The Gemmas on the fake GPU: their graphs, heads too wide for FlashAttention, and the memory estimate."""

from dataclasses import replace

import pytest

from megatron_opdv.verify.cases import random_responses, write_case
from megatron_opdv.verify.random_models import Size, write_random_model
from tests.gpu.launcher import on_fake_gpu, without_gpu
from tests.gpu.test_step import NARROW
from tests.processes import lines

pytestmark = [without_gpu, pytest.mark.slow]

# An image is 256 to 280 tokens, as in the real models.
SIZE = replace(NARROW, window=128, tile=128, vision_layers=2, max_pixels=280 * 8**2)
WIDE_HEADS = Size(head_dim=256, heads=2, kv_heads=1, vision_layers=1)  # 512 in the layers without a window
WAYS = {"full": "", "lora": "--lora-rank=2 --recompute-granularity=full"}
MEMORY_RUNS = [f"{family}-{way}" for family in ("gemma3", "gemma4", "gemma4_unified") for way in WAYS]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("gemmas")


@pytest.fixture(scope="module")
def results(root, rows):
    """One step of each of MEMORY_RUNS; and with 512-wide heads, the sampler alone and a step that samples."""
    commands = {}
    for name in MEMORY_RUNS:
        family, way = name.split("-")
        model = write_random_model(root / name / "model", family, tied=True, size=SIZE)
        steps = [{0: random_responses([24] * 8, 0)}]
        case = write_case(root / name, model, [("<image>?", [(200, 140)], [(48, 48)])], steps)
        sizes = ["--max-response-length=24", "--max-tokens-per-pack=256", "--global-batch-size=1"]
        commands[name] = [*case.flags(root / name / "run"), "--bf16", *sizes, *WAYS[way].split()]

    wide = write_random_model(root / "wide", "gemma4", size=WIDE_HEADS)
    commands["decoding"] = ["decoding", str(wide)]
    sizes = "--train-iters=1 --global-batch-size=1 --rollouts-per-prompt=2 --max-response-length=14"
    paths = [f"--hf-model={wide}", f"--data-path={rows}", f"--save={root}/sampling"]
    commands["sampling"] = [*paths, "--bf16", *sizes.split()]
    return on_fake_gpu(root, commands)


@pytest.mark.parametrize("name", MEMORY_RUNS)
def test_the_estimate_is_at_most_15_percent_above_the_peak(results, name):
    peak = results[name]["steps"][0]["peak"]
    print(
        f"{name}: the estimate is {results[name]['estimate'] / peak:.2f} of the peak, {peak / 2**20:.1f} MiB"
    )
    assert peak <= results[name]["estimate"] < 1.15 * peak


def test_a_graph_follows_the_window_without_the_host(results):
    result = results["decoding"]
    first, *later = result["passes"]
    assert first["traffic"] == {} and later == [first, first]
    assert max(len(token_ids) for token_ids, _ in result["plain"]) > WIDE_HEADS.window
    assert result["graphed"] == result["plain"]
    assert (result["captures"], result["bytes_left"]) == (1, 0)


def test_heads_too_wide_for_flash_attention_train_and_sample(results, root):
    assert "error" not in results["sampling"]
    (step,) = lines(root / "sampling/metrics.jsonl")
    print(f"512-wide heads: gap {step['rollout_logprob_gap']:.3f}")
    assert step["grad_norm"] > 0 and step["rollout_logprob_gap"] < 0.05
