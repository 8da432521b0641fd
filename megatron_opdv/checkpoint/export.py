"""From a checkpoint of any layout to a Hugging Face folder, in one process, one file at a time."""

import json
import math
import shutil
import warnings
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_opdv.checkpoint import adapter_card, folders, model_copy
from megatron_opdv.checkpoint.scratch import scratch_folder
from megatron_opdv.config.settings import ImageLimits
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.migrations.checkpoint import image_limits_of_run
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.models.experts.forms import Stored
from megatron_opdv.models.hub import load_prompt_builder
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.storage import EXPORT_SPLIT_KEY, MODEL_COPY

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}


def export(
    load: Path,
    output: Path,
    weights: str = "student",
    dtype: str = "auto",
    source_limits: bool = False,
    adapter: bool = False,
) -> None:
    """`dtype` is source, float32 or bfloat16; auto is float32 after float32 training, and else source."""
    checkpoint = folders.require_latest(load)
    kind = weights if checkpoint.step else "student"  # before training, the two are the same
    if kind not in checkpoint.kinds:
        raise UserError(f"--weights {weights}: {checkpoint.path} has no teacher of its own.")
    if adapter and not checkpoint.lora:
        raise UserError(f"--adapter: {checkpoint.path} has no adapters. Remove the flag to export the model.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output: {output} already exists. Remove it, or choose another folder.")
    model = checkpoint.path.parent / model_copy.FOLDER
    if not (model / model_copy.INDEX).exists():
        raise UserError(
            f"--load: {model} is missing. Copy a run's model/ folder together with its checkpoint."
        )
    tensors = MODEL_COPY.read(model / model_copy.INDEX)["tensors"]
    model_copy.verify(model)
    checkpoint.verify()
    if dtype == "auto":
        # Rounding to bf16 would lose most of what a float32 run has learnt at a small learning rate.
        dtype = "float32" if checkpoint.step and not checkpoint.identity["bf16"] else "source"
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(output.parent) as scratch:
            partial = scratch / "model"
            model_copy.copy_assets(model, partial)
            resizing = _declare_limits(partial, ImageLimits() if source_limits else _limits_of(checkpoint))
            if adapter:
                _write_adapter(partial, checkpoint, kind, getattr(torch, dtype, torch.float32), resizing)
            else:
                _write_weights(partial, tensors, checkpoint, kind, getattr(torch, dtype, None))
                if dtype != "source":
                    _declare_dtype(partial / "config.json", dtype)
            partial.rename(output)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot export to {output}: {error}") from None


def _read(path: Path, wanted: dict[str, Tensor]) -> None:
    with warnings.catch_warnings(action="ignore"):  # that there is one process
        dcp.load(wanted, checkpoint_id=path, no_dist=True)


def _adapters(checkpoint: folders.Checkpoint, kind: str) -> dict[str, Tensor]:
    stored: Any = dcp.FileSystemReader(checkpoint.path).read_metadata().state_dict_metadata
    wanted = {key: torch.empty(each.size) for key, each in stored.items() if key.startswith(f"{kind}/")}
    _read(checkpoint.path, wanted)
    return {key.removeprefix(f"{kind}/"): each for key, each in wanted.items()}


def _write_adapter(
    folder: Path, checkpoint: folders.Checkpoint, kind: str, dtype: torch.dtype, resizing: dict[str, Any]
) -> None:
    """Make a PEFT folder of one that holds the processor."""
    assert checkpoint.lora
    (folder / "config.json").unlink()  # with it, transformers would look here for the whole model
    base = read_run_config(checkpoint.path.parent).get("settings", {}).get("hf_model", "")
    adapters = {name: each.to(dtype) for name, each in _adapters(checkpoint, kind).items()}
    Lora(**checkpoint.lora).write_peft(folder, adapters, base)
    card = adapter_card.adapter_card(base, checkpoint.lora["rank"], resizing)
    (folder / adapter_card.FILE).write_text(card, encoding="utf-8")


def _write_weights(
    folder: Path,
    tensors: dict[str, Any],
    checkpoint: folders.Checkpoint,
    kind: str,
    dtype: torch.dtype | None,
) -> None:
    stored: Any = dcp.FileSystemReader(checkpoint.path).read_metadata().state_dict_metadata
    lora = Lora(**checkpoint.lora) if checkpoint.lora else None
    adapters, total = _adapters(checkpoint, kind) if lora else {}, 0
    metadata = {"format": "pt"}
    if "data_path" in checkpoint.identity:  # an imported model has trained on nothing
        metadata[EXPORT_SPLIT_KEY] = checkpoint.identity[EXPORT_SPLIT_KEY]
    for file, names in groupby(tensors, key=lambda name: tensors[name]["file"]):
        kept = (
            checkpoint.path.parent / model_copy.FOLDER / (Path(file).name if lora else model_copy.UNTRAINED)
        )
        with safe_open(kept, "pt") as untrained:
            values: dict[str, Tensor] = {}
            wanted: dict[str, Tensor] = {}
            experts: dict[str, list[Stored]] = defaultdict(list)
            for name in names:
                key, shape = f"{kind}/{tensors[name].get('same_as', name)}", tensors[name]["shape"]
                if "part_of" in tensors[name] and not lora:
                    piece = Stored(name, tuple(shape), **tensors[name]["part_of"])
                    experts[f"{kind}/{piece.within}"].append(piece)
                elif key in stored:
                    matrix = torch.empty(
                        shape[0], math.prod(shape[1:]), dtype=dtype or _DTYPES[tensors[name]["dtype"]]
                    )
                    values[name] = wanted.setdefault(key, matrix).view(shape)
                else:
                    value = untrained.get_tensor(name)
                    own = dtype if dtype and value.is_floating_point() else value.dtype
                    values[name] = (lora.merged(name, value, adapters) if lora else value).to(own)
            _read(checkpoint.path, wanted)
            for key, pieces in experts.items():  # one stack at a time, as a file may need a little of each
                stack = torch.empty(
                    stored[key].size, dtype=dtype or _DTYPES[tensors[pieces[0].name]["dtype"]]
                )
                _read(checkpoint.path, {key: stack})
                stack = stack.view(len(stack), -1, pieces[0].shape[1])  # in either form, the inputs' width
                for piece in pieces:
                    values[piece.name] = piece.cut_from(stack).clone(memory_format=torch.contiguous_format)
            values = {
                name: each.clone() if "same_as" in tensors[name] else each for name, each in values.items()
            }
            save_file(values, folder / Path(file).name, metadata=metadata)
            shutil.copymode(folder / "config.json", folder / Path(file).name)  # safetensors makes it private
            total += sum(value.nbytes for value in values.values())
    files = {name: entry["file"] for name, entry in tensors.items()}
    if set(files.values()) != {"model.safetensors"}:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _declare_dtype(path: Path, dtype: str) -> None:
    config = json.loads(path.read_bytes())
    parts = [config, *(config.get(name) or {} for name in ("text_config", "vision_config"))]
    outdated = [
        (part, key)
        for part in parts
        for key in ("dtype", "torch_dtype")
        if part.get(key) not in (None, dtype)
    ]
    for part, key in outdated:
        part[key] = dtype
    if outdated:
        path.write_text(json.dumps(config, indent=2))


def _limits_of(checkpoint: folders.Checkpoint) -> ImageLimits:
    limits = checkpoint.image_limits or image_limits_of_run(checkpoint.path, checkpoint.step)
    return ImageLimits(**limits)


def _declare_limits(folder: Path, limits: ImageLimits) -> dict[str, Any]:
    """Make the folder's processor resize images as training did. Return the settings that this changes."""
    if limits == ImageLimits():
        return {}
    prompts = load_prompt_builder(folder, limits)
    changes = prompts.processor_kwargs
    for path in filter(
        Path.exists, (folder / f"{name}_config.json" for name in ("preprocessor", "processor"))
    ):
        config = json.loads(path.read_bytes())
        images = config if path.name.startswith("pre") else config.get("image_processor", {})
        images.update(changes)
        for old, edge in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
            if old in images and "size" in changes:  # the older names would win
                images[old] = changes["size"].get(edge)
        if "max_image_size" in changes and not path.name.startswith("pre"):
            config["image_seq_len"] = prompts.processor.image_seq_len
        path.write_text(json.dumps(config, indent=2))
    if "max_image_size" in changes:
        return changes | {"image_seq_len": prompts.processor.image_seq_len}
    return changes
