"""A family that is one file and one line in the registry trains, samples and exports like the others."""

import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from megatron_opdv.checkpoint.export import export
from megatron_opdv.data.types import View
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.registry import FAMILIES
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import write_random_model
from tests.models.families import added_family
from tests.processes import lines, train_each

TOLERANCE = 1e-4
PLUGIN = f"--plugin={added_family.__file__}"
LAYOUTS = {
    "recomputed": "--recompute-granularity=full",
    "tensor": "--tensor-model-parallel-size=2 --sequence-parallel",
    "pipeline": "--pipeline-model-parallel-size=2",
    "context": "--context-parallel-size=2",
}


class PlainGemmaTrainer(PlainTrainer):
    def inputs(self, *args, **options):
        """Leave out the mask of image tokens, which changes nothing where an image is one token."""
        inputs = super().inputs(*args, **options)
        inputs.pop("token_type_ids", None)
        return inputs


def name_in_files(name):
    """From a parameter's name in transformers' model to its name in the files that transformers saves."""
    name = name.removeprefix("model.")
    return name.replace("language_model.", "language_model.model.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, added_family.MODEL_TYPE, added_family.ENTRY)
        yield write_random_model(tmp_path_factory.mktemp("model"), added_family.MODEL_TYPE, tied=True)


@pytest.fixture(scope="module")
def case(model, tmp_path_factory):
    return parity.awkward_case(tmp_path_factory.mktemp("case"), model)


@pytest.fixture(scope="module")
def runs(case, flags, tmp_path_factory):
    """A folder with a run for each of LAYOUTS, and "sampled", which has adapters and draws responses."""
    root = tmp_path_factory.mktemp("runs")
    commands = []
    for name, layout in LAYOUTS.items():
        options = [*layout.split(), *parity.FLAGS, "--vision-encoder=trained", PLUGIN]
        commands.append([*case.flags(root / name), *options, "everything"])
    sampling = [f"--hf-model={case.model}", "--train-iters=2", "--lora-rank=2", "--vision-encoder=trained"]
    commands.append(flags(root / "sampled", *sampling, PLUGIN))
    assert train_each(2, commands, root) == [None] * len(commands)
    return root


@pytest.fixture(scope="module")
def expected(case):
    plain = PlainGemmaTrainer(case.model, case.data, train_encoder=True, **parity.PLAIN_OPTIONS)
    outcome = parity.plain_outcome(case, plain)
    for kind, tensors in outcome.tensors.items():
        outcome.tensors[kind] = {name_in_files(name): tensor for name, tensor in tensors.items()}
    return outcome


@pytest.mark.parametrize("layout", LAYOUTS)
def test_three_steps_agree_with_transformers(layout, runs, expected):
    errors = parity.relative_errors(parity.run_outcome(runs / layout), expected)
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


def test_the_sampler_agrees_with_the_trainer_under_adapters(runs):
    steps = lines(runs / "sampled/metrics.jsonl")
    assert len(steps) == 2
    assert all(step["grad_norm"] > 0 and step["rollout_logprob_gap"] < TOLERANCE for step in steps)


def test_there_and_back_is_bit_exact(runs, model, tmp_path):
    export(runs / "tensor/iter_0000000", tmp_path / "hf")
    exported = load_file(tmp_path / "hf/model.safetensors")
    torch.testing.assert_close(exported, load_file(model / "model.safetensors"), rtol=0, atol=0)


def test_its_own_image_sizing_counts_the_tokens(model):
    prompts = load_prompt_builder(model)
    view = View("<image> or <image>?", (Image.new("RGB", (90, 20)), Image.new("RGB", (5, 7))))
    assert prompts.length(view) == len(prompts.build(view).token_ids)


def test_without_its_line_it_is_refused(model, monkeypatch):
    assert find_model(model).family == added_family.MODEL_TYPE
    monkeypatch.delitem(FAMILIES, added_family.MODEL_TYPE)
    with pytest.raises(UserError, match=r"not supported\. Use a SmolVLM, .*Qwen3-VL"):
        find_model(model)


def test_no_family_imports_megatron_until_it_builds_a_model():
    code = """
import sys
from megatron_opdv.models import hub
assert "torch" not in sys.modules
for model_type in hub.FAMILIES:
    hub.family_class(model_type)
assert "megatron" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
