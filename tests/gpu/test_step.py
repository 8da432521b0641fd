"""Whole steps in bf16 on the fake GPU: their values, the host's waits, cuDNN's plans and the memory."""

from dataclasses import replace

import pytest
import torch

from megatron_opdv.verify import parity
from megatron_opdv.verify.cases import random_responses, write_case
from megatron_opdv.verify.random_models import Size, write_random_model
from tests.conftest import EXPERT_FAMILIES, FAMILIES
from tests.gpu.launcher import on_fake_gpu, without_gpu
from tests.processes import lines
from tests.training.plain_methods import PLAIN

pytestmark = without_gpu

TRAINED = "--bf16", "--vision-encoder=trained"
# A step's own; then one for each of the teacher's packs, and two for each of the student's.
READ_BACKS = {"teacher.score_views": 1, "student._sum_over_ranks": 2, "optimizer.step": 1, "meter.read": 1}
READ_BACKS |= {"shard.checked_ids": 2, "head.run_head": 1}
# A 4B model's proportions, so that each kind of tensor has its true share of the memory.
NARROW = Size(
    hidden=80, ffn=304, layers=8, heads=8, kv_heads=2, vision_ffn=128, vision_layers=6, max_pixels=2**20
)
NARROW = replace(NARROW, vocab=1000, recurrent_key_heads=1, recurrent_head_dim=64)
COMPARED_FAMILIES = (*FAMILIES, EXPERT_FAMILIES[1])  # whose gradients are compared with transformers'
USABLE_BYTES = 52 * 2**20  # of the small GPU on which only some layers' activations fit


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def cases(root, tiny_model):
    """A tiny model with its rows and recorded responses, for each family."""
    return {family: parity.wide_case(root / family, tiny_model(family, True)) for family in COMPARED_FAMILIES}


def without_replay(flags):
    """Return a case's `flags` without its recorded responses, so that the embedded sampler draws them."""
    return [flag for flag in flags if "replay" not in flag]


def comparison_commands(root, cases):
    """A run of each family, whose gradients are compared with transformers'."""
    flags = [*TRAINED, *parity.FLAGS, "--method=vision-opd", "--micro-batch-size=3"]
    commands = {}
    for family, case in cases.items():
        name = f"{family}-values"
        commands[name] = [*case.flags(root / "runs" / name), *flags]
    return commands


def depth_commands(root, tiny_model):
    """A run of a shallow and of a deep model of each family, and one on a GPU that is too small."""
    flags = [*TRAINED, "--recompute-granularity=full", "--use-distributed-optimizer"]
    commands = {}
    for family in FAMILIES:
        deep = write_random_model(root / f"{family}-deep", family, size=Size(layers=8, vision_layers=6))
        for depth, model in {"shallow": tiny_model(family), "deep": deep}.items():
            case = parity.awkward_case(root / family / depth, model)
            name = f"{family}-{depth}"
            commands[name] = [*case.flags(root / "runs" / name), *flags]
    less_than_the_weights = "--gpu-memory-gb=0.0001"
    commands["too-large"] = [*case.flags(root / "runs/too-large"), *TRAINED, less_than_the_weights]
    return commands


def sampling_commands(root, cases, tiny_model):
    """Two runs with adapters on the embedded sampler: one with many options, and one at a high rate."""
    shared = ["--bf16", "--global-batch-size=2", "--rollouts-per-prompt=2", "--lora-rank=2"]
    sampling = [
        *without_replay(cases["qwen3_5"].flags(root / "runs/sampling")),
        *shared,
        "--train-iters=1",
        "--max-response-length=18",
        "--optimizer-cpu-offload",
        "--async-save",
        "--save-interval=1",
        f"--teacher-hf-model={tiny_model('qwen3_5_moe', wide=True)}",
    ]
    adapters = [
        *without_replay(cases["qwen3_vl"].flags(root / "runs/adapters")),
        *shared,
        "--train-iters=4",
        "--max-response-length=6",
        "--lr=0.05",
        "--lr-warmup-iters=0",
        "--micro-batch-size=1",
    ]
    return {"sampling": sampling, "adapters": adapters}


def many_sizes_command(root):
    """Sixteen steps, each with lengths of its own. The first nine span the range; the others lie between."""
    model = write_random_model(root / "large-images", "qwen3_vl", size=Size(layers=2, max_pixels=2**16))
    image_sizes = [(72, 256 + 8 * row) for row in range(16)]
    rows = [("<image>?", [size], [(32, 32)]) for size in image_sizes]
    order = [*range(0, 16, 2), *range(15, 0, -2)]
    steps = [{row: random_responses([5, 4 + row % 3], row)} for row in order]
    case = write_case(root / "many-sizes", model, rows, steps)
    return [*case.flags(root / "runs/many-sizes"), *TRAINED]


@pytest.fixture(scope="module")
def results(root, cases, tiny_model):
    """The result of each run by its name, all from one process on the fake GPU."""
    commands = comparison_commands(root, cases)
    commands |= depth_commands(root, tiny_model)
    commands |= sampling_commands(root, cases, tiny_model)
    commands["many-sizes"] = many_sizes_command(root)
    return on_fake_gpu(root, commands)


@pytest.fixture(scope="module")
def memory_results(root):
    """A step of a narrow model with no recomputation, with all of it, and with what a small GPU needs."""
    shared = [*TRAINED, "--max-response-length=24", "--global-batch-size=1", "--max-tokens-per-pack=512"]
    gigabytes = (USABLE_BYTES + 2**31) / 0.92 / 2**30  # with what the planner keeps in reserve
    ways = {
        "none": [],
        "full": ["--recompute-granularity=full"],
        "needed": ["--recompute-as-needed", f"--gpu-memory-gb={gigabytes}"],
    }
    commands = {}
    for family in FAMILIES[1:]:
        model = write_random_model(root / f"{family}-narrow", family, tied=True, size=NARROW)
        rows = [("<image>?", [(192, 160)], [(48, 48)])]
        steps = [{0: random_responses([24] * 8, 0)}]
        case = write_case(root / family / "long", model, rows, steps)
        for way, flags in ways.items():
            name = f"{family}-{way}"
            commands[name] = [*case.flags(root / "runs" / name), *shared, *flags]
    return on_fake_gpu(root, commands)


@pytest.mark.parametrize("family", COMPARED_FAMILIES)
def test_gradients_are_as_close_to_float32_as_those_of_transformers_in_bf16(results, root, cases, family):
    case = cases[family]
    options = {"train_encoder": True, **parity.PLAIN_OPTIONS}
    exact, theirs = (
        parity.plain_outcome(case, PLAIN["vision-opd"](case.model, case.data, dtype=dtype, **options))
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = parity.run_outcome(root / f"runs/{family}-values")
    assert parity.gradient_error(ours, exact) < 1.5 * parity.gradient_error(theirs, exact)
    calls = results[f"{family}-values"]["steps"][0]["calls"]
    assert {
        "aten._scaled_dot_product_cudnn_attention_backward",
        "aten._flash_attention_backward",
    } <= calls.keys()


def test_the_host_waits_eight_times_a_step_however_many_layers(results, family):
    shallow, deep = (results[f"{family}-{name}"]["steps"] for name in ("shallow", "deep"))
    for few, many in zip(shallow[1:], deep[1:], strict=True):
        assert few["read_backs"] == many["read_backs"] == READ_BACKS
        assert few["uploads"] == many["uploads"]
        collectives = ({k: v for k, v in step["calls"].items() if "c10d" in k} for step in (few, many))
        assert next(collectives) == next(collectives) != {}
        assert sum(many["calls"].values()) > 1.5 * sum(few["calls"].values())


def test_plans_and_compilations_stop_growing_on_images_of_many_sizes(results):
    steps = results["many-sizes"]["steps"]
    assert 0 < steps[8]["plans"] == steps[-1]["plans"]
    assert not any("compilation" in step["calls"] for step in steps[1:]) and steps[-1]["calls"]["compiled"]


def test_images_are_uploaded_from_pinned_memory(results):
    uploaded = results["many-sizes"]["steps"][-1]["uploaded_bytes"]
    assert uploaded["pinned"] > 10 * uploaded["pageable"]


def test_graphs_follow_the_adapters_at_a_high_rate(results, root):
    assert all(step["calls"]["graph"] for step in results["adapters"]["steps"])
    gaps = [step["rollout_logprob_gap"] for step in lines(root / "runs/adapters/metrics.jsonl")]
    assert len(gaps) == 4 and max(gaps) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_the_estimate_bounds_the_peak_and_only_what_must_be_is_recomputed(memory_results, root, family):
    none, full, needed = (memory_results[f"{family}-{name}"] for name in ("none", "full", "needed"))
    for result in none, full:
        ratio = result["estimate"] / result["steps"][0]["peak"]
        print(
            f"{family}: the estimate is {ratio:.2f} of the peak, {result['steps'][0]['peak'] / 2**20:.1f} MiB"
        )
        assert 1 <= ratio < 1.3
    (step,) = needed["steps"]
    assert 0 < step["recomputed"] < NARROW.layers and 0.7 * USABLE_BYTES < step["peak"] <= USABLE_BYTES
    norms = [
        lines(root / f"runs/{family}-{name}/metrics.jsonl")[0]["grad_norm"] for name in ("none", "needed")
    ]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


def test_a_run_that_cannot_fit_stops_before_it_writes_or_loads(results, root):
    assert "the GPU has room for 0.0" in results["too-large"]["error"]
    assert not (root / "runs/too-large/config.json").exists()


def test_the_embedded_sampler_and_the_speed_figures(results, root):
    waits = results["sampling"]["steps"][0]["read_backs"]
    # Looks at which responses have ended, after 1, 2, 9 and 17 tokens. Tables are read once, and twice
    # more to check the graph.
    sampler_waits = {
        name: count for name, count in waits.items() if name.startswith(("runner", "cache", "stages"))
    }
    assert sampler_waits == {"runner.running": 4, "runner.tables": 6}
    for step in lines(root / "runs/sampling/metrics.jsonl"):
        assert step["rollout_logprob_gap"] < 0.05 and 0 < step["mfu"] < step["mfu/trainer"] < 1
        phases = [
            value
            for name, value in step.items()
            if name.startswith("time/") and name not in ("time/step", "time/weight_sync")
        ]
        assert min(phases) > 0 and sum(phases) <= step["time/step"]
