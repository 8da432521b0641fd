"""--load-in-4bit in real processes, against transformers and PEFT on the same dequantised weights."""

import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.registry import family_class
from megatron_opdv.models.families.small_models import Size
from megatron_opdv.models.layers.four_bit import bitsandbytes_functions
from megatron_opdv.training.planning.plan import plan_dry_run
from megatron_opdv.verify import parity
from megatron_opdv.verify.random_models import write_random_model
from tests.conftest import FURTHER_FAMILIES
from tests.models.families.test_gemma_training import ADAPTED
from tests.processes import Forked, lines, train_each
from tests.run.test_resume import assert_same_run
from tests.training.layouts import FULL, PP, SP, TOLERANCE, TP
from tests.training.plain_methods import PLAIN

# Two tensor ranks each get whole blocks of this one. The default size's rows are no multiple of a block.
WHOLE_BLOCKS = Size(hidden=64, ffn=128, head_dim=32)
# Processes, flags, family and size.
RUNS = [
    (1, "", "smolvlm", Size()),
    (2, f"{TP} {SP} {FULL}", "qwen3_vl", WHOLE_BLOCKS),
    pytest.param(1, FULL, "qwen3_5", WHOLE_BLOCKS, marks=pytest.mark.slow),
    pytest.param(2, TP, "qwen3_5", WHOLE_BLOCKS, marks=pytest.mark.slow),
    pytest.param(2, PP, "qwen3_vl", WHOLE_BLOCKS, marks=pytest.mark.slow),
    *(pytest.param(1, "", family, WHOLE_BLOCKS, marks=pytest.mark.slow) for family in FURTHER_FAMILIES),
]
FOUR_BIT = "--lora-rank=4", "--load-in-4bit"


def is_block_weight(name):
    """Whether a Hugging Face tensor is the weight of a linear layer in the language model's blocks."""
    in_blocks = "language_model.layers." in name or "text_model.layers." in name
    is_gemma4_input = "per_layer" in name  # its small layers stay as they are
    return in_blocks and "proj" in name and name.endswith(".weight") and not is_gemma4_input


def write_dequantised(source, family, folder):
    """Copy a model, with each Hugging Face tensor of its blocks taken through NF4 on its own."""
    functions = bitsandbytes_functions()
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        if is_block_weight(family_class(family).parameter_name(name)):
            tensors[name] = functions.dequantize_4bit(*functions.quantize_4bit(tensor, quant_type="nf4"))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_adapter(model, family, folder):
    """Have PEFT write adapters for the blocks. Their B is not zero, so A has a gradient too."""
    from tests.peft_names import LoraConfig, get_peft_model

    torch.manual_seed(0)
    targets = ADAPTED if family.startswith("gemma4") else r".*(text|language)_model\.layers.*proj\w*"
    config = LoraConfig(r=3, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """prepared(family, size) is a case, the folder of its adapters, and the outcome of plain training."""

    @cache
    def make(family, size):
        root = tmp_path_factory.mktemp(family)
        model = write_random_model(root / "model", family, tied=True, size=size)
        dequantised = write_dequantised(model, family, root / "dequantised")
        adapter = write_adapter(model, family, root / "peft")
        case = parity.awkward_case(root / "case", model)
        plain = PLAIN["opd-v"](dequantised, case.data, adapter=adapter, **parity.PLAIN_OPTIONS)
        return case, adapter, parity.plain_outcome(case, plain)

    return make


@pytest.mark.parametrize(("processes", "layout", "family", "size"), RUNS)
def test_three_steps_agree_with_transformers_and_peft(processes, layout, family, size, prepared, tmp_path):
    case, adapter, wanted = prepared(family, size)
    command = [*case.flags(tmp_path / "run"), *layout.split(), f"--lora-init={adapter}", "--load-in-4bit"]
    assert train_each(processes, [[*command, *parity.FLAGS, "three_steps"]], tmp_path) == [None]
    errors = parity.relative_errors(parity.run_outcome(tmp_path / "run"), wanted)
    print(f"{family} {layout}: largest error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.fixture(scope="module")
def root(flags, held_out_rows, tmp_path_factory):
    """A folder of runs with the embedded sampler: `float32`, `bf16`, and `resumed`, which stopped once."""
    root = tmp_path_factory.mktemp("runs")
    shared = *FOUR_BIT, "--train-iters=4", "--rollouts-per-prompt=3", "--lr=3e-2"
    resumed = flags(root / "resumed", *shared, "--bf16", "--exit-interval=2")
    commands = [
        flags(root / "float32", *shared, "--valid-data-path", held_out_rows),
        flags(root / "bf16", *shared, "--bf16"),
        resumed,
        resumed,
    ]
    assert train_each(1, commands, root) == [None] * len(commands)
    return root


def test_the_sampler_draws_from_the_students_weights(root):
    for run, limit in ("float32", 1e-5), ("bf16", 0.05):
        assert max(step["rollout_logprob_gap"] for step in lines(root / run / "metrics.jsonl")) < limit


@pytest.mark.slow
def test_the_further_families_sample_from_4_bits_beside_a_frozen_teacher(flags, tiny_model, tmp_path):
    commands = []
    for family in FURTHER_FAMILIES:
        models = "--hf-model", tiny_model(family, True), "--teacher-hf-model", tiny_model(family, wide=True)
        sizes = "--train-iters=3", "--global-batch-size=1"
        commands.append(flags(tmp_path / family, *models, *FOUR_BIT, *sizes))
    assert train_each(1, commands, tmp_path) == [None] * len(commands)
    for family in FURTHER_FAMILIES:
        steps = lines(tmp_path / family / "metrics.jsonl")
        assert all(step["grad_norm"] > 0 and step["rollout_logprob_gap"] < TOLERANCE for step in steps)


def test_a_run_resumes_bit_for_bit_and_only_in_4_bits(root, flags):
    assert_same_run(root / "resumed", root / "bf16")
    with pytest.raises(UserError, match="--load-in-4bit was True and is False"):
        plan_dry_run(parse_settings(flags(root / "bf16", "--lora-rank=4", "--bf16", "--dry-run")))


def test_an_export_merges_into_the_sources_own_weights_and_says_so(root, tiny_model, tmp_path, caplog):
    export(root / "float32", tmp_path / "peft", adapter=True)
    assert "NF4" in (tmp_path / "peft/README.md").read_text() and "merged" not in caplog.text
    export(root / "float32", tmp_path / "merged")
    assert "merged into the source's own, unquantised" in caplog.text

    source = load_file(tiny_model("qwen3_vl", True) / "model.safetensors")
    adapters = load_file(tmp_path / "peft/adapter_model.safetensors")
    for name, merged in load_file(tmp_path / "merged/model.safetensors").items():
        wanted = source[name]
        if is_block_weight(name):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            wanted = (
                wanted + 32 / 4 * adapters[f"{module}.lora_B.weight"] @ adapters[f"{module}.lora_A.weight"]
            )
        torch.testing.assert_close(merged, wanted)


def test_eval_scores_a_run_merged_or_as_trained_and_serve_says_which(root, held_out_rows, tmp_path):
    run = root / "float32"

    def evaluate(*more):
        options = "--data-path", held_out_rows, "--max-response-length=5", "--output", tmp_path
        earlier = set(tmp_path.glob("*/rows-*.jsonl"))
        said = Forked("eval", "--hf-model", run, *options, *more).ends()
        (journal,) = set(tmp_path.glob("*/rows-*.jsonl")) - earlier
        return said, [record["response"] for record in lines(journal)]

    first, last = (
        [row["text"] for row in lines(run / f"validation/step_00000{step}.jsonl")] for step in (0, 4)
    )
    said, responses = evaluate("--load-in-4bit")
    assert "from 4-bit weights" in said and "unquantised" not in said
    assert responses == last != first
    said, _ = evaluate()
    assert "unquantised" in said
    for _ in range(2):  # the second finds the first's export
        assert "unquantised" in Forked("serve", "--hf-model", run, "--vllm=/bin/echo").ends()


@pytest.mark.fast
@pytest.mark.parametrize(
    ("family", "more", "message"),
    [
        ("qwen3_vl", "", "--load-in-4bit has no effect without --lora-rank"),
        ("qwen3_vl", "--lora-rank=2 --rollout-url=server", "servers would draw from unquantised weights"),
        ("qwen3_vl", "--lora-rank=2 --colocate-rollouts", "servers would draw from unquantised weights"),
        ("qwen3_vl", f"--lora-rank=2 {TP}", "would cut .* Use --tensor-model-parallel-size 1"),
        ("qwen3_vl_moe", "--lora-rank=2", "does not take a model with experts"),
    ],
)
def test_mistakes_are_refused_before_weights_load(flags, tiny_model, tmp_path, family, more, message):
    command = flags(tmp_path, "--hf-model", tiny_model(family), "--dry-run", "--load-in-4bit", *more.split())
    with pytest.raises(UserError, match=message):
        plan_dry_run(parse_settings(command))
