"""`megatron_opdv.export`, which `opdv export` also runs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_opdv.config.flags import build_options, flag
from megatron_opdv.quiet import quiet_megatron


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `opdv export`."""

    load: Path = flag(help="a run folder, or one of its iter_ folders")
    output: Path = flag(help="a new folder")
    weights: str = flag("student", "whose weights", choices=("student", "teacher"))
    dtype: str = flag(
        "auto",
        "auto is float32 after float32 training, and else each tensor's type in the source",
        choices=("auto", "source", "float32", "bfloat16"),
    )
    source_image_limits: bool = flag(False, "keep the source's pixel limits, not the run's")
    adapter: bool = flag(False, "of a LoRA run: a PEFT folder, not a merged model")


def export(load: str | os.PathLike[str], output: str | os.PathLike[str], **flags: Any) -> Path:
    """Convert a checkpoint to a Hugging Face folder, as `opdv export` does.

    Args:
        load: A run folder, or one of its iter_ folders.
        output: The folder to write. It must be new or empty.
        **flags: `weights`, `dtype`, `source_image_limits` and `adapter`, as the command's flags.

    Returns:
        The folder that was written.

    Raises:
        UserError: A flag or a folder is wrong, or the run ended clearly worse than it began.
    """
    options = build_options(ExportOptions, {"load": load, "output": output, **flags})
    quiet_megatron()
    from megatron_opdv.checkpoint.export import export as export_checkpoint
    from megatron_opdv.inference.export_notes import write_notes
    from megatron_opdv.run.decline import refuse_worse_model

    refuse_worse_model(options.load)
    # The model card quotes the run's scores only if the export has the weights and limits that were scored.
    as_validated = options.weights == "student" and not options.source_image_limits
    export_checkpoint(
        options.load,
        options.output,
        options.weights,
        options.dtype,
        options.source_image_limits,
        options.adapter,
        add_files=partial(write_notes, as_validated=as_validated),
    )
    return options.output
