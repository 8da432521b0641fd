"""The estimate against the peak of a step's tensors on the fake GPU, for each way of training."""

from dataclasses import replace

import pytest

from megatron_opdv.verify.cases import random_responses, write_case
from megatron_opdv.verify.random_models import write_random_model
from tests.gpu import test_step
from tests.gpu.launcher import on_fake_gpu, without_gpu
from tests.processes import lines

pytestmark = [without_gpu, pytest.mark.slow]

WAYS = {"full": "", "lora": "--lora-rank=2", "offloaded": "--optimizer-cpu-offload"}
WIDE = replace(test_step.NARROW, hidden=160, ffn=608, head_dim=32, vocab=4000)
EXPERTS = replace(test_step.NARROW, experts=32, chosen_experts=8, expert_ffn=32, dense_layers=())
# Family, size, image and flags: from mostly activations to mostly weights and state.
SIZES = {
    "long": ("qwen3_vl", test_step.NARROW, (256, 192), ""),
    "recurrent": ("qwen3_5", test_step.NARROW, (192, 160), "--recompute-granularity=full"),
    "experts": ("qwen3_vl_moe", EXPERTS, (192, 160), ""),
    "wide": ("qwen3_vl", WIDE, (192, 160), "--recompute-granularity=full"),
}
FOUR_BIT_RUNS = ("long", "recurrent", "wide", "sampler")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("memory")


@pytest.fixture(scope="module")
def commands(root):
    """One step of each of WAYS at each of SIZES, and one that samples."""
    shared = ["--bf16", "--max-response-length=24", "--max-tokens-per-pack=512", "--global-batch-size=1"]
    commands = {}
    for name, (family, size, image, size_flags) in SIZES.items():
        model = write_random_model(root / name / "model", family, tied=True, size=size)
        rows = [("<image>?", [image], [(48, 48)])]
        steps = [{0: random_responses([24] * 8, 0)}]
        case = write_case(root / name, model, rows, steps)
        for way, way_flags in WAYS.items():
            flags = case.flags(root / way / name)
            commands[f"{way}-{name}"] = [*flags, *shared, *size_flags.split(), *way_flags.split()]

    # So many prompts that the sampler needs more than the training does.
    without_replay = [flag for flag in commands["lora-wide"] if not flag.startswith(("--replay", "--save"))]
    commands["sampler"] = [
        *without_replay,
        f"--save={root}/sampler",
        "--global-batch-size=12",
        "--train-iters=1",
        "--max-response-length=6",
    ]
    return commands


@pytest.fixture(scope="module")
def results(root, commands):
    """The results of those on the fake GPU."""
    return on_fake_gpu(root, commands)


@pytest.fixture(scope="module")
def four_bit_results(root, commands):
    """The results of the commands that train adapters on a model without experts, in 4 bits."""
    folder = root / "4bit"
    folder.mkdir()
    in_4bit = {}
    for name in FOUR_BIT_RUNS:
        command = commands[name if name == "sampler" else f"lora-{name}"]
        in_4bit[name] = [*command, "--load-in-4bit", f"--save={folder / name}"]
    return on_fake_gpu(folder, in_4bit)


def assert_estimate_bounds_peak(name, result):
    peak = result["steps"][0]["peak"]
    print(f"{name}: the estimate is {result['estimate'] / peak:.2f} of the peak, {peak / 2**20:.1f} MiB")
    assert peak <= result["estimate"] < 1.15 * peak


@pytest.mark.parametrize("name", [*(f"{way}-{size}" for way in WAYS for size in SIZES), "sampler"])
def test_the_estimate_is_at_most_15_percent_above_the_peak(results, name):
    assert_estimate_bounds_peak(name, results[name])


@pytest.mark.parametrize("name", FOUR_BIT_RUNS)
def test_in_4bit_the_estimate_is_at_most_15_percent_above_the_peak(four_bit_results, name):
    assert_estimate_bounds_peak(f"{name} in 4 bits", four_bit_results[name])


def test_in_4bit_the_card_holds_one_unquantised_tensor_at_a_time(four_bit_results):
    loading = four_bit_results["wide"]["loading"]
    largest_in_float32 = 4 * 2 * WIDE.ffn * WIDE.hidden
    attention_width = 2 * (WIDE.heads + WIDE.kv_heads) * WIDE.head_dim
    blocks_in_bf16 = 2 * (3 * WIDE.ffn + attention_width) * WIDE.hidden * WIDE.layers
    assert loading["peak"] - loading["kept"] < 1.5 * largest_in_float32
    assert loading["peak"] < blocks_in_bf16


def test_in_4bit_graphs_draw_what_the_student_scores(four_bit_results, root):
    assert four_bit_results["sampler"]["steps"][0]["calls"]["graph"]
    (step,) = lines(root / "4bit/sampler/metrics.jsonl")
    assert step["rollout_logprob_gap"] < 0.05
