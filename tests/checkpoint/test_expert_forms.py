"""Experts as files hold them: stacked, transposed, or one by one."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.verify.parity import read_checkpoint
from megatron_opdv.verify.random_models import Size, write_random_model
from tests.checkpoint.test_conversion import save_in_files, tensors_of
from tests.processes import Forked, train_each

FORMS = "stacked", "transposed", "separate"


def in_form(tensors, form):
    """Return a model's tensors with its stacks of experts in one of FORMS."""
    converted = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if not module.endswith(".experts") or form == "stacked":
            converted[name] = tensor
        elif form == "transposed":
            converted[name] = tensor.mT.contiguous()
        elif "down" in kind:
            for index, down in enumerate(tensor):
                converted[f"{module}.{index}.down_proj.weight"] = down.clone()
        else:
            for index, gate_and_up in enumerate(tensor):
                gate, up = gate_and_up.chunk(2)
                converted[f"{module}.{index}.gate_proj.weight"] = gate.clone()
                converted[f"{module}.{index}.up_proj.weight"] = up.clone()
    return converted


@pytest.fixture(scope="module")
def root(flags, tmp_path_factory):
    """A folder with a model in each form, a run on each (`run-FORM`), and a run with adapters (`lora`).

    Gate and up together are square, so their shape does not tell the form. Each layer spans both files.
    """
    root = tmp_path_factory.mktemp("forms")
    model = write_random_model(root / "model", "qwen3_vl_moe", size=replace(Size(), expert_ffn=24))
    tensors = AutoModelForImageTextToText.from_pretrained(model).state_dict()
    (model / "model.safetensors").unlink()
    for form in FORMS:
        folder = shutil.copytree(model, root / form)
        save_in_files(in_form(tensors, form), folder, ["part0.safetensors", "part1.safetensors"])
    more = "--expert-model-parallel-size=2", "--train-iters=2", "--bf16", "--use-distributed-optimizer"
    commands = [flags(root / f"run-{form}", "--hf-model", root / form, *more) for form in FORMS]
    commands.append(flags(root / "lora", "--hf-model", root / "transposed", *more, "--lora-rank=2"))
    assert train_each(2, commands, root) == [None] * 4
    return root


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_alike_and_is_exported_as_it_came(root, form, tmp_path):
    export(root / f"run-{form}", tmp_path / "hf")
    trained, start = (
        read_checkpoint(root / "run-stacked/iter_0000002")["student"],
        tensors_of(root / "stacked"),
    )
    wanted = {name: trained.get(name, each).view(each.shape) for name, each in start.items()}
    assert all(not torch.equal(wanted[name], start[name]) for name in start if ".experts." in name)
    torch.testing.assert_close(tensors_of(tmp_path / "hf"), in_form(wanted, form), rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS[1:])
def test_an_import_goes_there_and_back_bit_for_bit(root, form, tmp_path):
    Forked("import", "--hf-model", root / form, "--save", tmp_path / "run").ends()
    export(tmp_path / "run", tmp_path / "hf")
    torch.testing.assert_close(tensors_of(tmp_path / "hf"), tensors_of(root / form), rtol=0, atol=0)
    assert not any("experts" in name for name in load_file(tmp_path / "run/model/untrained.safetensors"))


def test_merged_adapters_change_attention_and_leave_the_experts(root, tmp_path):
    export(root / "lora", tmp_path / "hf")
    got, source = tensors_of(tmp_path / "hf"), tensors_of(root / "transposed")
    changed = [name for name in source if not torch.equal(got[name], source[name])]
    assert any("q_proj" in name for name in changed) and not any("experts" in name for name in changed)


def test_a_missing_expert_is_named(root, flags, tmp_path):
    folder, name = shutil.copytree(root / "separate", tmp_path / "model"), "1.mlp.experts.5.up_proj.weight"
    for file in folder.glob("*.safetensors"):
        save_file({key: each.clone() for key, each in load_file(file).items() if name not in key}, file)
    assert f"{name} is missing" in Forked("train", *flags(tmp_path / "run", "--hf-model", folder)).ends(2)
