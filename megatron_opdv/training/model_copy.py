"""A run folder's `model/`: all that an export needs besides a checkpoint, so that the source may go away."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from megatron_opdv.errors import RunError
from megatron_opdv.formats import flush, read_record, write_record
from megatron_opdv.hub import HfModel

FOLDER = "model"
INDEX = "opdv_tensors.json"  # each source tensor's file, shape and type
UNTRAINED = "untrained.safetensors"  # the vision encoder, and tensors that we do not use, such as MTP's
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def keep_source(run: Path, source: HfModel, always_trained: Collection[str]) -> None:
    folder = run / FOLDER
    if (folder / INDEX).exists() and read_record(folder / INDEX)["fingerprint"] == source.fingerprint:
        return
    shutil.rmtree(folder, ignore_errors=True)
    copy_assets(source.folder, folder)
    tensors, untrained = {}, {}
    for path in sorted(set(source.tensor_files.values())):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                stored = file.get_slice(name)
                tensors[name] = {"file": path.name, "shape": stored.get_shape(), "dtype": stored.get_dtype()}
                if source.tied and name == "lm_head.weight":
                    tensors[name]["same_as"] = next(each for each in always_trained if "embed_tokens" in each)
                elif name not in always_trained:
                    untrained[name] = file.get_tensor(name)
    try:
        save_file(untrained, folder / UNTRAINED)
        shutil.copymode(folder / "config.json", folder / UNTRAINED)  # safetensors makes it private
    except SafetensorError as error:
        raise RunError(f"cannot write {folder / UNTRAINED}; is the disk full? ({error})") from None
    for path in folder.rglob("*"):
        flush(path)
    write_record(folder / INDEX, {"fingerprint": source.fingerprint, "tensors": tensors})


def copy_assets(source: Path, target: Path) -> None:
    """Copy configs, tokenizer, processor, chat templates and licence: every file but the weights."""
    for path in [*source.iterdir(), *source.glob("additional_chat_templates/*")]:
        if path.is_file() and not path.name.endswith((*_WEIGHT_SUFFIXES, INDEX)):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
