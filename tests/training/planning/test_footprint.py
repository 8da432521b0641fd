"""The memory estimate. tests/gpu/test_step.py compares it with a step's peak."""

import re
import shutil
from types import SimpleNamespace

import pytest

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import METHODS
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.training.planning import budget, footprint
from megatron_opdv.training.planning.activations import Activations
from megatron_opdv.training.planning.workload import Workload
from megatron_opdv.training.rollout_setup import max_sequences
from tests.models.families.backbones import BACKBONES, true_config
from tests.models.families.gemmas import GEMMAS
from tests.processes import ROOT, Forked

RECIPES = {"Qwen3-VL-4B": "3vl_4b", "Qwen3-VL-8B": "3vl_8b", "Qwen3.5-4B": "35_4b", "Qwen3.5-9B": "35_9b"}
REQUIRED = ["--hf-model=m", "--data-path=d", "--save=s"]
PROMPT_TOKENS = 3366
# Rows whose images cannot be made smaller, which is all that the advice asks of them.
DATA = SimpleNamespace(
    longest_prompt=PROMPT_TOKENS, replay=None, prompts=SimpleNamespace(limits_to_suggest=list)
)


def workload_of(name, *flags):
    """A dry run of the real backbone `name` with these flags, on prompts of the paper's length."""
    settings = parse_settings([*REQUIRED, "--dry-run", *flags])
    config = true_config(name)
    method = METHODS[settings.method](settings)
    return Workload(
        settings=settings,
        method=method,
        trainable=Trainable.of(settings, family_of(config)),
        tied=config.tie_word_embeddings,
        teacher=None,
        needs_sampler=method.samples,
        longest_prompt=PROMPT_TOKENS,
        longest_training_prompt=PROMPT_TOKENS,
    )


def check_dry_run(workload):
    budget.check_dry_run(workload, DATA)


def recipe_flags(recipe):
    """The trainer's flags under a Slurm recipe, on GPUs of 79 GiB with the servers elsewhere."""
    script = (ROOT / f"slurm/opdv_qwen{recipe}.sh").read_text()
    flags = " ".join(re.findall(r"RECIPE_FLAGS\+?=\((.*)\)", script)).split()
    sizes = dict(re.findall(r"\{(TP|PP):=(\d+)", script))
    flags.append(f"--tensor-model-parallel-size={sizes['TP']}")
    flags.append(f"--pipeline-model-parallel-size={sizes.get('PP', 1)}")
    if sizes["TP"] != "1":
        flags.append("--sequence-parallel")
    return [*flags, "--bf16", "--gpu-memory-gb=79", "--rollout-url=server"]


def recomputed_layers(workload, stage, response_tokens):
    """The text layers that --recompute-as-needed recomputes for one prompt with eight such responses."""
    state = footprint.state(footprint.estimate(workload, stage))
    free = footprint.planned_free_memory(workload.settings) - state
    activations = Activations(workload.student, workload, stage)
    text_layers, _ = activations.layers_to_recompute(PROMPT_TOKENS + 8 * response_tokens, 4 * 3350, free)
    return text_layers


@pytest.mark.fast
@pytest.mark.parametrize(
    ("flags", "each"),
    [
        ("", 20),
        ("--bf16", 24),
        ("--bf16 --method=grpo", 18),
        ("--bf16 --use-distributed-optimizer --world-size=4", 12),
    ],
)
def test_state_is_so_many_bytes_for_each_of_transformers_parameters(flags, each):
    sizes = footprint.estimate(workload_of("Qwen3-VL-4B", "--vision-encoder=trained", *flags.split()), 0)
    assert (
        sum(sizes[name] for name in ("weights", "gradients", "optimizer", "teacher"))
        == each * BACKBONES["Qwen3-VL-4B"][-1]
    )


@pytest.mark.fast
def test_stages_share_the_weights_and_recomputation_saves_activations():
    whole = footprint.estimate(workload_of("Qwen3-VL-8B"), 0)
    cut = workload_of("Qwen3-VL-8B", "--pipeline-model-parallel-size=3")
    assert sum(footprint.estimate(cut, stage)["weights"] for stage in range(3)) == whole["weights"]
    lean = footprint.estimate(workload_of("Qwen3-VL-8B", "--recompute-granularity=full"), 0)
    assert lean["activations"] < whole["activations"] / 4


@pytest.mark.fast
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_fits_and_would_not_without_its_recomputation(name):
    flags = [*recipe_flags(RECIPES[name]), "--world-size=6"]
    workload = workload_of(name, *flags)
    check_dry_run(workload)
    without = [flag for flag in flags if flag != "--recompute-as-needed"]
    with pytest.raises(UserError, match="It fits with --recompute-as-needed"):
        check_dry_run(workload_of(name, *without))
    layers = workload.student.family.text.num_hidden_layers
    assert recomputed_layers(workload, 0, 141) < recomputed_layers(workload, 0, 1024) < layers


@pytest.mark.fast
def test_a_users_own_recomputation_wins_over_the_recipes():
    def chosen(*flags):
        layout = parse_settings([*REQUIRED, "--recompute-as-needed", *flags]).layout
        return layout.recompute_as_needed, layout.recompute_granularity, layout.recompute_method

    assert chosen() == (True, "full", "block")
    assert chosen("--recompute-granularity=full") == (False, "full", "uniform")
    assert chosen("--recompute-activations") == (False, "selective", None)
    assert chosen("--recompute-method=block", "--recompute-num-layers=3") == (False, "full", "block")


@pytest.mark.fast
@pytest.mark.parametrize("name", ["Qwen3-VL-4B", "Qwen3.5-4B"])
@pytest.mark.parametrize(
    ("card", "flags", "limit"),
    [
        (24, "--lora-rank 16 --bf16 --recompute-as-needed", 22),
        (48, "--bf16 --recompute-as-needed --optimizer-cpu-offload", 44),
    ],
)
def test_a_4b_model_fits_one_card_with_the_flags_that_a_dry_run_names(name, card, flags, limit):
    with pytest.raises(UserError, match=f"It fits with {flags}\\."):
        check_dry_run(workload_of(name, f"--gpu-memory-gb={card}"))
    workload = workload_of(name, f"--gpu-memory-gb={card}", *flags.split())
    check_dry_run(workload)
    for free in None, footprint.planned_free_memory(workload.settings):
        sizes = footprint.estimate(workload, 0, free)
        assert sizes["sampler"] > 2**30 and footprint.peak(sizes) < limit * 2**30


@pytest.mark.fast
@pytest.mark.parametrize(("name", "card"), [("Qwen3-VL-8B", 16), ("Qwen3-VL-4B", 12)])
def test_a_small_card_takes_4_bits_whatever_the_batch(name, card):
    small = f"--gpu-memory-gb={card}", "--max-response-length=256"
    flags = "--lora-rank 16 --load-in-4bit --bf16 --recompute-as-needed"
    with pytest.raises(UserError, match=f"It fits with {flags}\\."):
        check_dry_run(workload_of(name, *small))
    sizes = []
    for batch in 48, 4800:
        workload = workload_of(name, *small, *flags.split(), f"--global-batch-size={batch}")
        check_dry_run(workload)
        sizes.append(footprint.estimate(workload, 0, free_memory=0))
    print(name, {use: round(size / 2**30, 2) for use, size in sizes[0].items()})
    assert sizes[0] == sizes[1] and sizes[0]["sampler"] < sizes[0]["activations"]


@pytest.mark.fast
@pytest.mark.parametrize("flags", ["--gpu-memory-gb=48", "--gpu-memory-gb=16 --rollout-url=server"])
def test_4_bits_are_not_suggested_where_adapters_fit_or_servers_draw(flags):
    with pytest.raises(UserError) as refusal:
        check_dry_run(workload_of("Qwen3-VL-8B", *flags.split()))
    assert "--load-in-4bit" not in str(refusal.value)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("flags", "states_by_stage"),
    [
        ("", [48 * 8]),
        ("--method=seq-kd", [48]),
        ("--method=blink-opd --rollouts-per-prompt=8", [2 * 48 * 8]),
        ("--method=grpo", [0]),
        ('--method=json-kd --json-template={"a":0}', [0]),
        ("--pipeline-model-parallel-size=2 --world-size=8", [0, 12 * 8]),
    ],
)
def test_the_teachers_hidden_states_count_as_host_memory(flags, states_by_stage):
    sizes = "--bf16", "--global-batch-size=48", "--max-response-length=100"
    workload = workload_of("Qwen3-VL-8B", *sizes, *flags.split())
    for stage, responses in enumerate(states_by_stage):
        assert footprint.host_bytes(workload, stage) == responses * 100 * 4096 * 2


@pytest.mark.fast
def test_a_small_host_is_warned_of_hidden_states_and_refused_state(monkeypatch, caplog):
    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 2**22}.get)  # 16 GiB
    budget._check_host(workload_of("Qwen3-VL-8B", "--bf16"), stage=0)
    assert not caplog.text
    budget._check_host(workload_of("Qwen3-VL-8B", "--bf16", "--max-response-length=8192"), stage=0)
    assert "about 24 GiB of host memory with the teacher's hidden states" in caplog.text
    with pytest.raises(UserError, match="with --optimizer-cpu-offload the run needs"):
        budget._check_host(workload_of("Qwen3-VL-8B", "--bf16", "--optimizer-cpu-offload"), stage=0)


@pytest.mark.fast
def test_a_colocated_server_is_given_no_more_sequences_than_it_has_states_for():
    workload = workload_of("Qwen3.5-4B", "--bf16", "--colocate-rollouts", "--world-size=4")
    weights = 2 * BACKBONES["Qwen3.5-4B"][-1]
    state = 24 * 32 * 128 * 128 * 4  # recurrent layers, heads, a head's matrix, and float32
    counts = {room: max_sequences(workload, room * 2**30) for room in (14, 20, 70)}
    assert 8 <= counts[14] < counts[20] < counts[70] == 256
    assert all(weights + count * state < room * 2**30 for room, count in counts.items())


@pytest.mark.fast
def test_the_30b_recipe_fits_its_four_nodes():
    workload = workload_of("Qwen3-VL-30B-A3B", *recipe_flags("3vl_30b"), "--world-size=24")
    check_dry_run(workload)
    sizes = [footprint.estimate(workload, stage) for stage in range(3)]
    # All 24 ranks together hold Adam's moments and the float32 weights exactly once.
    assert 8 * sum(each["optimizer"] for each in sizes) == pytest.approx(
        12 * BACKBONES["Qwen3-VL-30B-A3B"][-1]
    )


def test_a_dry_run_plans_the_235b_on_64_gpus_and_no_rank_holds_it_whole(flags, tiny_model, tmp_path):
    model = shutil.copytree(
        tiny_model("qwen3_vl_moe"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    true_config("Qwen3-VL-235B-A22B").save_pretrained(model)
    command = (
        "train",
        *flags(tmp_path / "run", "--hf-model", model, "--dry-run", "--world-size=64", "--gpu-memory-gb=140"),
    )
    command += ("--pipeline-model-parallel-size=8",)
    advice = re.search(r"It fits with (.*)\.", Forked(*command).ends(2))[1]
    assert "--expert-model-parallel-size" in advice
    said = Forked(*command, *advice.split()).ends()
    assert "235,670,022,896 parameters" in said and "It fits a GPU of 140 GiB" in said


def test_a_dry_run_says_whether_it_fits_and_which_flags_would(flags, tmp_path):
    command = "train", *flags(tmp_path, "--dry-run", "--max-response-length=200000", "--gpu-memory-gb=10")
    advice = re.search(r"It fits with (.*)\.", Forked(*command).ends(2))[1]
    assert "--recompute-as-needed" in advice
    assert "It fits a GPU of 10 GiB" in Forked(*command, *advice.split()).ends()


def test_context_ranks_share_out_patches_only_of_a_sharded_encoder():
    sharded = family_of(true_config("Qwen3-VL-4B"))
    replicated = family_of(GEMMAS["gemma-4-31B"]())
    assert footprint._patches(sharded, visual_tokens=100, context_ranks=2) == 200  # 2 × 2 patches a token
    assert footprint._patches(replicated, visual_tokens=100, context_ranks=2) == 900  # 3 × 3
