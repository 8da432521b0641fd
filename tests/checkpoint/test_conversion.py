"""Import and export."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_opdv.verify.parity import read_checkpoint
from megatron_opdv.verify.random_models import write_random_model
from tests.processes import Forked, run


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As Qwen3.5 is published: bf16 but for a few tensors, in several files, with MTP tensors."""
    folder = write_random_model(tmp_path_factory.mktemp("source"), "qwen3_5", tied=True, dtype=torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    tensors["mtp.fc.weight"] = torch.randn(4, 8).bfloat16()
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
    for name in tensors:
        if name.endswith("A_log"):
            tensors[name] = tensors[name].float() + 1e-4
    file_names = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
    save_in_files(tensors, folder, file_names, metadata={"format": "pt"})
    return folder


def save_in_files(tensors, folder, file_names, metadata=None):
    """Deal the tensors out to these safetensors files in turn, and write the index of them."""
    weight_map = {name: file_names[index % len(file_names)] for index, name in enumerate(tensors)}
    for file_name in file_names:
        own = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file_name}
        save_file(own, folder / file_name, metadata)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def tensors_of(folder):
    """Return all the tensors of a Hugging Face folder, by name."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors.update(load_file(file))
    return tensors


def test_the_tools_go_there_and_back_bit_for_bit_without_the_source(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    run(
        [
            sys.executable,
            "tools/convert_hf_to_megatron.py",
            "--hf-model",
            copy,
            "--save",
            tmp_path / "megatron",
        ]
    )
    shutil.rmtree(copy)
    exported = run(
        [
            sys.executable,
            "tools/convert_megatron_to_hf.py",
            "--load",
            tmp_path / "megatron",
            "--output",
            tmp_path / "hf",
        ]
    )
    assert "Warning" not in exported.stderr
    torch.testing.assert_close(tensors_of(tmp_path / "hf"), tensors_of(source), rtol=0, atol=0)
    assert {path.name for path in (tmp_path / "hf").iterdir()} == {path.name for path in source.iterdir()}
    for name in ("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"):
        assert (tmp_path / "hf" / name).read_bytes() == (source / name).read_bytes()
    assert "already exists" in Forked(
        "export", "--load", tmp_path / "megatron", "--output", tmp_path / "hf"
    ).ends(2)


def test_a_trained_export_loads_and_holds_what_was_learnt(source, flags, tmp_path):
    Forked("import", "--hf-model", source, "--save", tmp_path / "start").ends()
    for name, more in {"run": ["--load", tmp_path / "start"], "direct": []}.items():
        Forked("train", *flags(tmp_path / name, "--hf-model", source, "--train-iters=2", *more)).ends()
    saved, before = read_checkpoint(tmp_path / "run/iter_0000002"), tensors_of(source)
    torch.testing.assert_close(saved, read_checkpoint(tmp_path / "direct/iter_0000002"), rtol=0, atol=0)
    for weights in ("student", "teacher"):
        Forked(
            "export", "--load", tmp_path / "run", "--output", tmp_path / weights, "--weights", weights
        ).ends()
        model, report = AutoModelForImageTextToText.from_pretrained(
            tmp_path / weights, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["mismatched_keys"] and model.dtype == torch.float32
        assert AutoProcessor.from_pretrained(tmp_path / weights).chat_template
        for name, weight in model.named_parameters():
            assert torch.equal(weight.flatten(), saved[weights].get(name, before[name].float()).flatten())
        exported = tensors_of(tmp_path / weights)
        assert torch.equal(exported["lm_head.weight"], model.get_input_embeddings().weight)
        assert not torch.equal(exported["lm_head.weight"], before["lm_head.weight"].float())
        assert torch.equal(exported["mtp.fc.weight"], before["mtp.fc.weight"].float())
