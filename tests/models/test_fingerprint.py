"""Models are told apart by all of their weights."""

import json
import random
import shutil

from safetensors.torch import load_file, save_file

from megatron_opdv.migrations.fingerprints import quick_part, upgrade_fingerprint
from megatron_opdv.models.fingerprint import tensor_hashes
from megatron_opdv.models.hub import find_model


def test_any_one_number_changes_it(tiny_model, tmp_path):
    source = tiny_model("qwen3_vl", True)
    copy = shutil.copytree(source, tmp_path / "copy")
    original = find_model(source).fingerprint
    assert find_model(copy).fingerprint == original
    generator = random.Random(0)
    for name in generator.sample(sorted(load_file(source / "model.safetensors")), 8):
        tensors = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}
        tensors[name].view(-1)[-1] += 1
        save_file(tensors, copy / "model.safetensors")
        changed = find_model(copy).fingerprint
        assert quick_part(changed) == quick_part(original)
        assert upgrade_fingerprint(original, changed) != changed


def test_neither_the_files_nor_the_ranks_change_it(tiny_model, tmp_path):
    source = tiny_model("qwen3_vl", True)
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, copy / file)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert find_model(copy).fingerprint == find_model(source).fingerprint
    shards = sorted(copy.glob("*.safetensors"))
    assert tensor_hashes(shards, 0, 2) | tensor_hashes(shards, 1, 2) == tensor_hashes(shards)
