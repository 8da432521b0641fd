"""Import, export, and the formats that users keep."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_opdv.verify.parity import read_checkpoint
from megatron_opdv.verify.random_models import write_random_model
from tests.processes import Forked, lines, run


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As Qwen3.5 is published: bf16 but for a few tensors, in several files, with MTP tensors."""
    folder = write_random_model(tmp_path_factory.mktemp("source"), "qwen3_5", tied=True, dtype=torch.bfloat16)
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 8).bfloat16()}
    tensors |= {name: each.float() + 1e-4 for name, each in tensors.items() if name.endswith("A_log")}
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
    (folder / "model.safetensors").unlink()
    files = {
        name: f"model.safetensors-0000{1 + index % 2}-of-00002.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file(
            {name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def tensors_of(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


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


@pytest.fixture
def stored(tmp_path):
    """A run of format version 1, stopped after the first of two steps; its model, data and final metrics."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path, filter="data")
    return tmp_path


def stored_flags(folder, save="run"):
    paths = f"--hf-model={folder}/model", f"--data-path={folder}/data/rows.jsonl", f"--save={folder / save}"
    return "train", *paths, f"--replay-rollouts={folder}/rollouts", "--lr=3e-3", "--lr-warmup-iters=0"


def test_a_stored_run_exports_reports_and_resumes(stored):
    Forked("export", "--load", stored / "run", "--output", stored / "hf").ends()
    assert tensors_of(stored / "hf").keys() == tensors_of(stored / "model").keys()
    Forked("report", stored / "run").ends()
    assert "Resuming" in Forked(*stored_flags(stored)).ends()
    got, wanted = (lines(path) for path in (stored / "run/metrics.jsonl", stored / "metrics.jsonl"))
    assert [each["loss"] for each in got] == pytest.approx([each["loss"] for each in wanted], rel=1e-3)


@pytest.mark.parametrize("file", ["config.json", "iter_0000001/opdv.json", "model/opdv_tensors.json"])
def test_a_newer_format_is_refused(stored, file):
    path = stored / "run" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert "has format version 3" in Forked(*stored_flags(stored)).ends(2)
