"""The Gemmas in real processes, against transformers.

Their small models have a window of 11 tokens, which is shorter than an image, a prompt and some responses.
The small Gemma 4 has four layers, of which the last two reuse the keys and values of the first two.
"""

from functools import cache
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.verify import parity
from tests.peft_names import LoraConfig, get_peft_model
from tests.processes import batched_runs, lines, train_each
from tests.training.layouts import CP, FULL, OVERLAP, PP, SP, TOLERANCE, TP
from tests.training.plain_methods import PLAIN

GEMMAS = ("gemma3", "gemma4", "gemma4_unified")
# All linear layers of the blocks, but for the projection that gives a full layer's keys and values at once.
ADAPTED = r".*language_model\.layers\.(.*([qvo]_proj|mlp.*_proj|_input_gate|_projection)|0\..*k_proj)"


class Run(NamedTuple):
    """One training run to compare. Without adapters, the encoder trains too."""

    family: str
    processes: int
    flags: str = ""
    adapters: bool = False
    method: str = "opd-v"

    def __str__(self):
        flags = self.flags.replace("-model-parallel-size", "").replace("--", "").split()
        trained = "adapters" if self.adapters else "weights"
        return ",".join([self.family, f"x{self.processes}", self.method, trained, *flags])


LAYOUTS = [
    (1, ""),
    (2, f"{TP} {SP}"),
    (2, f"{PP} --micro-batch-size=1"),
    (2, f"{TP} {SP} {FULL}", True),
]
RUNS = [Run(family, *layout) for family in GEMMAS for layout in LAYOUTS]
RUNS += [
    Run("gemma3", 2, CP),
    Run("gemma4", 2, CP),
    Run("gemma3", 2, OVERLAP),
    Run("gemma4_unified", 2, OVERLAP),
    Run("gemma4", 2, f"{TP} --recompute-activations --recompute-modules core_attn mlp"),
    Run("gemma4", 2, f"{OVERLAP} {FULL}"),
    # One set of keys crosses the cut; then both cross it, after one has been reused.
    Run("gemma4", 2, f"{PP} {FULL} --decoder-first-pipeline-num-layers=1"),
    Run("gemma4", 2, f"{PP} {FULL} --decoder-first-pipeline-num-layers=3", adapters=True),
    Run("gemma4", 4, f"{TP} {SP} {PP} {FULL}"),
    Run("gemma4", 2, method="grpo"),
    Run("gemma4", 2, method="va-opd", flags="--positive-view=zoom"),
]
QUICK = [Run("gemma3", 2, f"{TP} {SP}"), Run("gemma4", 2, f"{PP} --micro-batch-size=1")]


def over(runs):
    """Run a test once for each of `runs`. Those that are not QUICK are marked slow."""
    cases = [pytest.param(run, id=str(run), marks=[] if run in QUICK else [pytest.mark.slow]) for run in runs]
    return pytest.mark.parametrize("run", cases)


@pytest.fixture(scope="module")
def case(tiny_model, tmp_path_factory):
    """case(family) is a tied model with its rows and saved rollouts."""
    return cache(
        lambda family: parity.awkward_case(tmp_path_factory.mktemp("case"), tiny_model(family, True))
    )


@pytest.fixture(scope="module")
def adapter(case, tmp_path_factory):
    """adapter(family) is one that PEFT wrote. Its B is not zero, so A has a gradient too."""

    @cache
    def make(family):
        torch.manual_seed(0)
        config = LoraConfig(r=3, lora_alpha=1, target_modules=ADAPTED, init_lora_weights=False)
        folder = tmp_path_factory.mktemp("peft")
        model = AutoModelForImageTextToText.from_pretrained(case(family).model)
        get_peft_model(model, config).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="module")
def folder_of(case, adapter, request):
    """folder_of(run) is the run's folder. The first call trains all the selected runs of its size."""

    def command_of(run, folder):
        trained = f"--lora-init={adapter(run.family)}" if run.adapters else "--vision-encoder=trained"
        flags = [*case(run.family).flags(folder), *run.flags.split(), trained, f"--method={run.method}"]
        return [*flags, *parity.FLAGS, "everything"]

    return batched_runs(request, command_of)


@pytest.fixture(scope="module")
def expected(case, adapter):
    """expected(family, adapters, method) is what plain transformers gets."""

    @cache
    def outcome(family, adapters, method):
        trained = {"adapter": adapter(family)} if adapters else {"train_encoder": True}
        plain = PLAIN[method](case(family).model, case(family).data, **trained, **parity.PLAIN_OPTIONS)
        return parity.plain_outcome(case(family), plain)

    return outcome


@over(RUNS)
def test_three_steps_agree_with_transformers(run, folder_of, expected):
    wanted = expected(run.family, run.adapters, run.method)
    errors = parity.relative_errors(parity.run_outcome(folder_of(run)), wanted)
    print(f"{run}: largest error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@over([run for run in RUNS if not run.adapters and run.method == "opd-v"])
def test_there_and_back_is_bit_exact(run, folder_of, case, tmp_path):
    export(folder_of(run) / "iter_0000000", tmp_path / "hf")
    source = load_file(case(run.family).model / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), source, rtol=0, atol=0)


@over([Run(family, 2, f"{PP} --micro-batch-size=1") for family in GEMMAS[1:]])
def test_audio_and_constants_are_exported_unchanged_and_all_else_has_moved(run, folder_of, case, tmp_path):
    export(folder_of(run), tmp_path / "hf")
    before = load_file(case(run.family).model / "model.safetensors")
    after = load_file(tmp_path / "hf/model.safetensors")
    constants = ("layer_scalar", "_min", "_max", "std_bias", "std_scale")
    untrained = {name for name in before if "audio" in name or name.endswith(constants)}
    assert any("audio" in name for name in untrained)
    assert {name for name in before if torch.equal(before[name], after[name])} == untrained


@pytest.mark.slow
def test_the_sampler_agrees_with_the_trainer_across_ranks(flags, tiny_model, tmp_path):
    layouts = [f"{TP} {SP} --lora-rank=2", PP, f"{PP} --decoder-first-pipeline-num-layers=3"]
    runs = [("gemma4", layout) for layout in layouts] + [("gemma3", f"{TP} --lora-rank=2")]
    commands = []
    for index, (family, layout) in enumerate(runs):
        sizes = ["--train-iters=2", "--max-response-length=16", "--rollouts-per-prompt=2"]
        commands.append(
            flags(tmp_path / str(index), "--hf-model", tiny_model(family), *sizes, *layout.split())
        )
    assert train_each(2, commands, tmp_path) == [None] * len(commands)
    for index in range(len(runs)):
        steps = lines(tmp_path / f"{index}/metrics.jsonl")
        print(f"{runs[index]}: gap {max(step['rollout_logprob_gap'] for step in steps):.1e}")
        assert all(step["grad_norm"] > 0 and step["rollout_logprob_gap"] < TOLERANCE for step in steps)
