"""Experts as files hold them: stacked, transposed, or one by one."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.verify.parity import read_checkpoint
from megatron_opdv.verify.random_models import Size, write_random_model
from tests.checkpoint.test_conversion import tensors_of
from tests.processes import Forked, train_each

FORMS = "stacked", "transposed", "separate"


def in_form(tensors, form):
    found = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith(".experts") or form == "stacked":
            found[name] = tensor
        elif form == "transposed":
            found[name] = tensor.mT.contiguous()
        else:
            for index, expert in enumerate(tensor):
                parts = (
                    {"down": expert}
                    if "down" in kind
                    else dict(zip(("gate", "up"), expert.chunk(2), strict=True))
                )
                found |= {f"{stem}.{index}.{key}_proj.weight": each.clone() for key, each in parts.items()}
    return found


@pytest.fixture(scope="module")
def root(flags, tmp_path_factory):
    """Gate and up together are square, so their shape does not tell the form. Files share each layer."""
    root = tmp_path_factory.mktemp("forms")
    model = write_random_model(root / "model", "qwen3_vl_moe", size=replace(Size(), expert_ffn=24))
    tensors = AutoModelForImageTextToText.from_pretrained(model).state_dict()
    (model / "model.safetensors").unlink()
    for form in FORMS:
        own, folder = in_form(tensors, form), shutil.copytree(model, root / form)
        files = {name: f"part{index % 2}.safetensors" for index, name in enumerate(own)}
        for file in {*files.values()}:
            save_file({name: own[name] for name in own if files[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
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
