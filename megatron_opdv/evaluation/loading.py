"""Opens the model that is evaluated or diagnosed: a hub name, a model folder or a run folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.checkpoint.folders import TRACKER
from megatron_opdv.checkpoint.scratch import scratch_folder
from megatron_opdv.config.settings import ChatOptions, ImageLimits
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.errors import OpdvError, RowError, UserError
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.run.reader import read_config


@dataclass(frozen=True)
class ModelOptions:
    output: Path
    weights: str | None
    box_format: str
    box_padding: float
    chat: ChatOptions
    column: Sequence[str] | None
    run_column: Sequence[str]  # the --column that the run was trained with
    max_response_length: int
    image_limits: ImageLimits
    skip: Callable[[RowError], None] | None  # is told of each bad row; None stops at the first

    def limits_for(self, name: str) -> ImageLimits:
        """The image flags if any is given, else those that the run was trained with."""
        given = self.image_limits
        return given if given != ImageLimits() else ImageLimits.of(run_settings(name))

    def chat_for(self, name: str) -> ChatOptions:
        """Each flag that is not given is as the run was trained."""
        given = {key: value for key, value in vars(self.chat).items() if value}
        return ChatOptions.of(run_settings(name) | given)

    def open_rows(self, paths: Sequence[str | Path], splits: tuple[str, ...]) -> RowSet:
        """Without --column, the run's own applies to files that have those columns."""
        if self.run_column and not self.column:
            with suppress(OpdvError):  # a fault other than a missing column is raised again below
                return open_set(paths, self.box_format, self.run_column, self.box_padding, splits=splits)
        return open_set(paths, self.box_format, self.column, self.box_padding, splits=splits)

    def longest_prompt(self, model: HfModel) -> int:
        context = model.config.text_config.max_position_embeddings
        if self.max_response_length >= context:
            raise UserError(f"--max-response-length must be below {context}, the model's context.")
        return context - self.max_response_length


def _run_folder(name: str) -> Path:
    path = Path(name).resolve()
    return path.parent if path.name.startswith("iter_") and path.is_dir() else path


def is_run(name: str) -> bool:
    """Whether it is a run folder, or one of its checkpoints."""
    folder = _run_folder(name)
    if (folder / "metrics.jsonl").is_file() and not (folder / TRACKER).is_file():
        raise UserError(
            f"--hf-model: the run {name} has saved no checkpoint yet. Wait for its --save-interval."
        )
    return (folder / TRACKER).is_file()


def run_settings(name: str) -> dict[str, Any]:
    """The settings that a run was trained with; empty if `name` is not a run."""
    folder = _run_folder(name)
    return read_config(folder)["settings"] if is_run(name) and (folder / "config.json").exists() else {}


@contextmanager
def open_model(name: str, options: ModelOptions) -> Iterator[HfModel]:
    """A run folder is exported for as long as it is needed, under --output: /tmp is often too small."""
    if not is_run(name):
        yield find_model(name)
        return
    from megatron_opdv.checkpoint.export import export

    with scratch_folder(options.output) as folder:
        export(Path(name), folder / "hf", weights=options.weights or "student", source_limits=True)
        yield find_model(folder / "hf")


def device_and_dtype() -> tuple[str, Any]:
    """bfloat16 on a GPU that has it: in float32, torch's grouped-query attention forms the whole matrix."""
    import torch

    from megatron_opdv.gpu import has_gpu, prefers_bf16

    return "cuda" if has_gpu() else "cpu", torch.bfloat16 if prefers_bf16() else torch.float32


def embedded_engine(model: HfModel) -> Engine:
    quiet_megatron()
    from megatron_opdv.gpu import prefers_bf16
    from megatron_opdv.rollout.embedded.engine import load_engine

    return load_engine(model, bf16=prefers_bf16())
