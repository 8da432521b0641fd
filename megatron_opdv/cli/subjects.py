"""What `opdv eval` and `opdv diagnose` share: the model under test, which may be a run folder."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_opdv.checkpoint.folders import TRACKER
from megatron_opdv.config.flags import positive_int
from megatron_opdv.config.settings import IMAGE_FLAGS, ImageLimits, add_trainer_flags
from megatron_opdv.errors import RowError, RunError, UserError
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.storage import write_whole

if TYPE_CHECKING:
    import torch

    from megatron_opdv.rollout.embedded import EmbeddedEngine


def add_subject_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", choices=("student", "teacher"), help="of a run folder (default: student)"
    )
    add_trainer_flags(parser, "box_format", "column", "on_bad_row", *IMAGE_FLAGS)
    parser.add_argument(
        "--max-response-length", type=positive_int, default=1024, metavar="TOKENS", help="default: 1024"
    )


def skipper(args: argparse.Namespace) -> Callable[[RowError], None] | None:
    return (lambda error: print(f"skipped: {error}", file=sys.stderr)) if args.on_bad_row == "skip" else None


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
    """Empty for what is not a run."""
    from megatron_opdv.run.reader import read_config

    folder = _run_folder(name)
    return read_config(folder)["settings"] if is_run(name) and (folder / "config.json").exists() else {}


def limits_of(args: argparse.Namespace, settings: dict[str, Any]) -> ImageLimits:
    """The image flags if any is given, else those that the run was trained with."""
    if (given := ImageLimits.of(vars(args))) != ImageLimits():
        return given
    return ImageLimits.of(settings)


@contextmanager
def open_model(name: str, args: argparse.Namespace) -> Iterator[HfModel]:
    """A run folder is exported for as long as it is needed, under --output: /tmp is often too small."""
    if not is_run(name):
        yield find_model(name)
        return
    from megatron_opdv.checkpoint.export import export

    with tempfile.TemporaryDirectory(prefix=".export-", dir=args.output) as folder:
        export(Path(name), Path(folder) / "hf", weights=args.weights or "student", source_limits=True)
        yield find_model(Path(folder) / "hf")


def longest_prompt(model: HfModel, args: argparse.Namespace) -> int:
    context = model.config.text_config.max_position_embeddings
    if args.max_response_length >= context:
        raise UserError(f"--max-response-length must be below {context}, the model's context.")
    return context - args.max_response_length


def embedded_place() -> tuple[str, torch.dtype]:
    """A GPU gets bfloat16: in float32, torch's attention on shared key heads forms the whole matrix."""
    import torch

    from megatron_opdv.gpu import has_gpu

    return ("cuda", torch.bfloat16) if has_gpu() else ("cpu", torch.float32)


def embedded_engine(model: HfModel) -> EmbeddedEngine:
    from megatron_opdv.rollout.embedded import EmbeddedEngine

    return EmbeddedEngine(model, *embedded_place())


def make_output(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"--output: cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from None


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False).encode(errors="replace").decode()
    try:
        write_whole(path, text + "\n")
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
