"""Opens a model for inference: a hub name, a model folder, a run folder or one of its checkpoints.

A run folder is the --save of a training run, and each `iter_` folder in it is a checkpoint. To "export" one
is to write it as a Hugging Face model. Adapters are LoRA weights, and a run's "source" is the model that it
began with. The "embedded" engine generates in this process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_opdv.checkpoint.folders import TRACKER, Checkpoint, require_latest
from megatron_opdv.checkpoint.scratch import scratch_folder
from megatron_opdv.config.topics import ChatOptions, ImageLimits
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.run.reader import read_config


def is_run(name: str) -> bool:
    """Return whether `name` is a run folder, or one of its `iter_` folders.

    Raises:
        UserError: If it is a run that has no checkpoint yet.
    """
    folder = run_folder(name)
    if (folder / TRACKER).is_file():
        return True
    if (folder / "metrics.jsonl").is_file():
        raise UserError(
            f"--hf-model: the run {name} has saved no checkpoint yet. Wait for its --save-interval."
        )
    return False


def run_settings(name: str) -> dict[str, Any]:
    """Return the settings that the run `name` was trained with, by flag. They are empty if it is no run."""
    folder = run_folder(name)
    if is_run(name) and (folder / "config.json").exists():
        return read_config(folder)["settings"]
    return {}


def image_limits_for(name: str, given: ImageLimits) -> ImageLimits:
    """Return the `given` limits if any is set, and else those that the run `name` was trained with."""
    if given != ImageLimits():
        return given
    return ImageLimits.of(run_settings(name))


def chat_options_for(name: str, given: ChatOptions) -> ChatOptions:
    """Return the `given` chat options. Each one that is not set is taken from the run `name`."""
    overrides = {key: value for key, value in vars(given).items() if value}
    return ChatOptions.of(run_settings(name) | overrides)


@contextmanager
def open_model(name: str, scratch_parent: Path, weights: str | None = None) -> Iterator[HfModel]:
    """Give the model `name` as a Hugging Face folder. A run is exported for as long as the block lasts.

    The export has its base model's image limits. `image_limits_for` returns the run's.

    Args:
        name: A hub name, a model folder, a run folder (for its latest checkpoint) or an `iter_` folder.
        scratch_parent: The folder under which a run is exported. /tmp is often too small.
        weights: Of a run, "student" (the default) or "teacher".
    """
    if not is_run(name):
        yield find_model(name)
        return
    from megatron_opdv.checkpoint.export import export

    with scratch_folder(scratch_parent) as folder:
        export(Path(name), folder / "hf", weights=weights or "student", source_limits=True)
        yield find_model(folder / "hf")


def adapter_checkpoint(name: str) -> Checkpoint | None:
    """Return the checkpoint that `name` stands for, if that is a run with adapters."""
    if not is_run(name):
        return None
    checkpoint = require_latest(Path(name))
    return checkpoint if checkpoint.lora else None


def frozen_model(checkpoint: Checkpoint) -> HfModel:
    """Return the model that a checkpoint's adapters belong on: its run's own copy of the source."""
    from megatron_opdv.checkpoint import model_copy

    return find_model(checkpoint.path.parent / model_copy.FOLDER)


def max_prompt_length(model: HfModel, max_response_length: int) -> int:
    """Return the most tokens that a prompt may have, so that the response fits in the model's context."""
    context = model.config.text_config.max_position_embeddings
    if max_response_length >= context:
        raise UserError(f"--max-response-length must be below {context}, the model's context.")
    return context - max_response_length


def device_and_dtype() -> tuple[str, Any]:
    """Return the device's name and the torch dtype for inference.

    That is bfloat16 on a GPU that has it, and else float32. bfloat16 saves memory: in float32, torch's
    grouped-query attention has no fused kernel, and forms the whole attention matrix.
    """
    import torch

    from megatron_opdv.gpu import has_gpu, prefers_bf16

    device = "cuda" if has_gpu() else "cpu"
    dtype = torch.bfloat16 if prefers_bf16() else torch.float32
    return device, dtype


def embedded_engine(model: HfModel) -> Engine:
    """Load the model's weights into an engine that decodes in this process. The caller closes it."""
    quiet_megatron()
    from megatron_opdv.gpu import prefers_bf16
    from megatron_opdv.rollout.embedded.engine import load_engine

    return load_engine(model, bf16=prefers_bf16())


def four_bit_engine(
    model: HfModel, adapters: Checkpoint | None, scratch_parent: Path, weights: str | None = None
) -> Engine:
    """Like `embedded_engine`, with the model's blocks in 4 bits, and any adapters unmerged as in training.

    Args:
        model: The frozen weights.
        adapters: The checkpoint of the adapters to put on them, if any.
        scratch_parent: The folder under which those are exported, until they are loaded.
        weights: Whose adapters: "student" (the default) or "teacher".
    """
    quiet_megatron()
    from megatron_opdv.checkpoint.export import export
    from megatron_opdv.gpu import prefers_bf16
    from megatron_opdv.models.lora.spec import read_peft
    from megatron_opdv.rollout.embedded.engine import load_engine

    if adapters is None:
        return load_engine(model, bf16=prefers_bf16(), four_bit=True)
    with scratch_folder(scratch_parent) as folder:
        export(adapters.path, folder / "peft", weights=weights or "student", adapter=True)
        lora, _ = read_peft(folder / "peft")
        return load_engine(model, bf16=prefers_bf16(), lora=lora, four_bit=True)


def run_folder(name: str) -> Path:
    """Return `name` as an absolute path or, if it is an `iter_` folder, the run folder that holds it."""
    path = Path(name).resolve()
    if path.name.startswith("iter_") and path.is_dir():
        return path.parent
    return path
