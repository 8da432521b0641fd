"""Qwen2.5-VL against transformers, from files in the form in which it was published."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.config.layout import Layout
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.fit import fit_layout
from megatron_opdv.models.flops import Flops
from megatron_opdv.models.hub import find_model
from megatron_opdv.models.weights import check_tensors
from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import write_random_model
from tests.models.families.backbones import true_config
from tests.peft_names import LoraConfig, PeftModel, get_peft_model
from tests.processes import lines, train_each
from tests.training.layouts import CP, FULL, PP, SHARDED, SP, TOLERANCE, TP

# The processes and flags of each run. Those with "adapters" in their names train PEFT's.
RUNS = {
    "alone": (1, ""),
    "adapters": (1, ""),
    "tensor": (2, f"{TP} {SP} {FULL}"),
    "tensor-adapters": (2, f"{TP} {SP}"),
    "pipeline": (2, f"{PP} --micro-batch-size=1"),
    "context": (2, CP),
    "data": (2, SHARDED),
}
EACH_RUN = [
    pytest.param(name, marks=[pytest.mark.slow] if processes > 1 else [])
    for name, (processes, _) in RUNS.items()
]


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def flatten_config(folder):
    """Rewrite a config.json as transformers 4.41 wrote it: the text model's fields at the top."""
    path = folder / "config.json"
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del text["layer_types"], text["model_type"]
    text["rope_theta"] = rope["rope_theta"]
    text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    text["sliding_window"] = 8  # which means nothing, as use_sliding_window is false

    vision = config["vision_config"]
    del vision["rope_parameters"], vision["model_type"]
    vision["in_chans"] = vision.pop("in_channels")
    path.write_text(json.dumps(config | text))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    model = write_random_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl", tied=True)
    flatten_config(model)
    stored_names = load_file(model / "model.safetensors").keys()
    assert {"visual.merger.ln_q.weight", "model.layers.0.self_attn.q_proj.bias"} < stored_names
    return parity.awkward_case(tmp_path_factory.mktemp("case"), model)


@pytest.fixture(scope="module")
def adapter(case, tmp_path_factory):
    """One that PEFT wrote, on every linear layer. Its B is not zero, so A has a gradient too."""
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    folder = tmp_path_factory.mktemp("peft")
    get_peft_model(load(case.model), config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def runs(case, adapter, flags, tmp_path_factory):
    """runs(processes) is a folder with those RUNS, and "sampled", which draws its responses."""

    @cache
    def launch(processes):
        root = tmp_path_factory.mktemp(f"x{processes}")
        commands = []
        for name, (size, layout) in RUNS.items():
            trained = f"--lora-init={adapter}" if "adapters" in name else "--vision-encoder=trained"
            if size == processes:
                options = [*layout.split(), *parity.FLAGS, trained]
                commands.append([*case.flags(root / name), *options, "everything"])
        sampling = [
            f"--hf-model={case.model}",
            "--train-iters=2",
            f"--tensor-model-parallel-size={processes}",
        ]
        commands.append(flags(root / "sampled", *sampling))
        assert train_each(processes, commands, root) == [None] * len(commands)
        return root

    return launch


@pytest.fixture(scope="module")
def expected(case, adapter):
    """expected(has_adapters) is what plain transformers gets."""

    @cache
    def outcome(has_adapters):
        trained = {"adapter": adapter} if has_adapters else {"train_encoder": True}
        plain = PlainTrainer(case.model, case.data, **trained, **parity.PLAIN_OPTIONS)
        return parity.plain_outcome(case, plain)

    return outcome


@pytest.mark.parametrize("name", EACH_RUN)
def test_three_steps_agree_with_transformers(name, runs, expected):
    processes, _ = RUNS[name]
    errors = parity.relative_errors(parity.run_outcome(runs(processes) / name), expected("adapters" in name))
    print(f"{name}: largest error {max(errors.values()):.1e}")
    assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_sampler_agrees_with_the_trainer(processes, runs):
    steps = lines(runs(processes) / "sampled/metrics.jsonl")
    print(f"largest gap {max(step['rollout_logprob_gap'] for step in steps):.1e}")
    assert len(steps) == 2
    assert all(step["grad_norm"] > 0 and step["rollout_logprob_gap"] < TOLERANCE for step in steps)


@pytest.mark.parametrize("name", ["alone", pytest.param("tensor", marks=pytest.mark.slow)])
def test_there_and_back_is_bit_exact_under_the_published_names(name, runs, case, tmp_path):
    processes, _ = RUNS[name]
    export(runs(processes) / name / "iter_0000000", tmp_path / "hf")
    exported = load_file(tmp_path / "hf/model.safetensors")
    torch.testing.assert_close(exported, load_file(case.model / "model.safetensors"), rtol=0, atol=0)


def test_an_export_has_what_was_trained_and_the_frozen_encoder(runs, case, tmp_path):
    export(runs(1) / "sampled", tmp_path / "hf")
    before = load(case.model).state_dict()
    after = load(tmp_path / "hf").state_dict()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "visual" in name and "merger" not in name}


def test_merged_adapters_are_those_that_peft_merges(runs, case, tmp_path):
    export(runs(1) / "adapters", tmp_path / "merged")
    export(runs(1) / "adapters", tmp_path / "adapter", adapter=True)
    by_peft = PeftModel.from_pretrained(load(case.model), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), by_peft.state_dict())


def test_files_with_the_names_of_transformers_parameters_are_read_too(case, tmp_path):
    folder = shutil.copytree(case.model, tmp_path / "model")
    parameters = {name: weight.detach() for name, weight in load(case.model).named_parameters()}
    save_file(parameters, folder / "model.safetensors")
    source = find_model(folder)
    check_tensors(family_of(source.config), source)
    assert source.shapes == find_model(case.model).shapes


def test_the_flops_count_attention_within_windows():
    flops = Flops(family_of(true_config("Qwen2.5-VL-3B")))
    # Joining two images of 640 patches adds pairs only in the four layers that see whole images.
    assert flops.encoder([1280]) - flops.encoder([640, 640]) == 4 * (2 * 640**2) * (4 * 1280)


def test_a_sliding_window_is_refused():
    config = true_config("Qwen2.5-VL-3B")
    config.text_config.layer_types[-1] = "sliding_attention"
    with pytest.raises(UserError, match="a layer type 'sliding_attention'"):
        family_of(config)


def test_a_layout_that_the_3b_cannot_take_is_refused_with_the_nearest():
    family = family_of(true_config("Qwen2.5-VL-3B"))
    with pytest.raises(UserError, match=r"2 key-value heads.*\n +--tensor-model-parallel-size 2 "):
        fit_layout(Layout(tensor_model_parallel_size=4), family, world_size=4)
