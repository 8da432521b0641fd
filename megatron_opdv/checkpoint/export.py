"""From a checkpoint of any layout to a Hugging Face folder, in one process.

A layout is a choice of parallel sizes. The "source" is the model that the run began with, of which the run
keeps a copy in `model/`. The teacher is the moving average of the student's weights. Adapters are LoRA
weights, and "limits" bound the pixels of an image.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError

from megatron_opdv.checkpoint import adapter_card, folders, model_copy
from megatron_opdv.checkpoint.export_weights import read_adapters, write_weights
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.checkpoint.scratch import scratch_folder
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.migrations.checkpoint import image_limits_of_run
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.models.hub import load_prompt_builder
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.storage import Record

log = logging.getLogger(__name__)

_DTYPES = {"source": None, "float32": torch.float32, "bfloat16": torch.bfloat16}


def export(
    load: Path,
    output: Path,
    weights: str = "student",
    dtype: str = "auto",
    source_limits: bool = False,
    adapter: bool = False,
    add_files: Callable[[Path, Checkpoint, ImageLimits], None] | None = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder, which appears only once it is whole.

    Args:
        load: A run folder, for its latest checkpoint, or one of its `iter_` folders.
        output: The folder to write. It must be new or empty.
        weights: "student", or "teacher" for the student's moving average.
        dtype: "source", "float32" or "bfloat16". "auto" is float32 after float32 training, and else source.
        source_limits: Keep the source's limits on an image's pixels, in place of those of training.
        adapter: Write the LoRA adapters alone, as a PEFT folder, and do not merge them into the model.
        add_files: Is called with the folder before that appears, the checkpoint, and the folder's limits.

    Raises:
        UserError: If the run lacks what is asked for or is damaged, or `output` is taken.
        RunError: If the files cannot be written.
    """
    if dtype != "auto" and dtype not in _DTYPES:
        raise UserError(f"--dtype {dtype} is unknown; choose one of auto, {', '.join(_DTYPES)}.")
    checkpoint = folders.require_latest(load)
    kind = weights if checkpoint.step else "student"  # before training, the two are the same
    if kind not in checkpoint.kinds:
        raise UserError(f"--weights {weights}: {checkpoint.path} has no teacher of its own.")
    if adapter and not checkpoint.lora:
        raise UserError(f"--adapter: {checkpoint.path} has no adapters. Remove the flag to export the model.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output: {output} already exists. Remove it, or choose another folder.")
    copy = _verified_model_copy(checkpoint)
    checkpoint.verify()
    if not adapter:
        warn_of_merged_weights(checkpoint)

    if dtype == "auto":
        # Rounding to bf16 would lose most of what a float32 run has learnt at a small learning rate.
        trained_in_float32 = checkpoint.step > 0 and not checkpoint.identity["bf16"]
        dtype = "float32" if trained_in_float32 else "source"
    torch_dtype = _DTYPES[dtype]
    limits = ImageLimits() if source_limits else _training_limits(checkpoint)

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(output.parent) as scratch:
            folder = scratch / "model"
            model_copy.copy_assets(copy, folder)
            processor_kwargs = _declare_limits(folder, limits)
            if adapter:
                _write_adapter(folder, checkpoint, kind, torch_dtype or torch.float32, processor_kwargs)
            else:
                write_weights(folder, checkpoint, kind, torch_dtype)
                if torch_dtype:
                    _declare_dtype(folder / "config.json", dtype)
            if add_files:
                add_files(folder, checkpoint, limits)
            folder.rename(output)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot export to {output}: {error}") from None


def warn_of_merged_weights(checkpoint: Checkpoint) -> None:
    """If a checkpoint was trained in 4 bits, say that its merged model has other frozen weights."""
    if checkpoint.trained_in_4bit:
        log.warning(
            "%s was trained on 4-bit weights. Its adapters are merged into the source's own, unquantised "
            "weights, so answers may differ from training's. To score it as trained: opdv eval "
            "--load-in-4bit",
            checkpoint.path,
        )


def _verified_model_copy(checkpoint: Checkpoint) -> Path:
    """Return the `model/` folder beside a checkpoint. Raise UserError if it is missing or damaged."""
    copy = checkpoint.path.parent / model_copy.FOLDER
    if not (copy / model_copy.INDEX).exists():
        raise UserError(
            f"--load: {copy} is missing. Copy a run's model/ folder together with its checkpoint."
        )
    model_copy.verify(copy)
    return copy


def _training_limits(checkpoint: Checkpoint) -> ImageLimits:
    """Return the limits on an image's pixels that the checkpoint was trained with."""
    limits = checkpoint.image_limits or image_limits_of_run(checkpoint.path, checkpoint.step)
    return ImageLimits(**limits)


def _write_adapter(
    folder: Path, checkpoint: Checkpoint, kind: str, dtype: torch.dtype, processor_kwargs: Record
) -> None:
    """Turn `folder`, which holds the model's configs and processor, into a PEFT folder with a README.

    `kind` is "student" or "teacher". `processor_kwargs` are the image settings that the README passes to
    vLLM.
    """
    assert checkpoint.lora
    (folder / "config.json").unlink()  # with it, transformers would look here for the whole model
    settings = read_run_config(checkpoint.path.parent).get("settings", {})
    base_model = settings.get("hf_model", "")
    adapters = {name: tensor.to(dtype) for name, tensor in read_adapters(checkpoint, kind).items()}
    Lora(**checkpoint.lora).write_peft(folder, adapters, base_model)
    card = adapter_card.adapter_card(base_model, checkpoint.lora["rank"], processor_kwargs)
    if checkpoint.trained_in_4bit:
        card += adapter_card.FOUR_BIT_NOTE
    (folder / adapter_card.FILE).write_text(card, encoding="utf-8")


def _declare_dtype(path: Path, dtype: str) -> None:
    """Set each dtype that the config.json at `path` names. A file that is already right stays untouched."""
    config = json.loads(path.read_bytes())
    changed = False
    for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
        for key in ("dtype", "torch_dtype"):
            if section.get(key) not in (None, dtype):
                section[key] = dtype
                changed = True
    if changed:
        path.write_text(json.dumps(config, indent=2))


def _declare_limits(folder: Path, limits: ImageLimits) -> Record:
    """Make the folder's processor resize images as training did. Return the settings that this changes."""
    if limits == ImageLimits():
        return {}
    prompts = load_prompt_builder(folder, limits)
    image_settings = prompts.processor_kwargs
    processor_settings = prompts.sizing.processor_changes()

    # A model has either file, or both.
    path = folder / "preprocessor_config.json"
    if path.exists():
        config = json.loads(path.read_bytes())
        _update_image_config(config, image_settings)
        path.write_text(json.dumps(config, indent=2))
    path = folder / "processor_config.json"
    if path.exists():
        config = json.loads(path.read_bytes())
        _update_image_config(config.get("image_processor", {}), image_settings)
        config.update(processor_settings)
        path.write_text(json.dumps(config, indent=2))
    return image_settings | processor_settings


def _update_image_config(config: Record, settings: Record) -> None:
    """Put `settings` into an image processor's config, in place."""
    config.update(settings)
    if "size" not in settings:
        return
    # Where a config has transformers' older names for the limits, those win over `size`.
    for older_name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if older_name in config:
            config[older_name] = settings["size"].get(edge)
