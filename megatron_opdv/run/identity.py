"""What makes a run the same run: its fixed flags, and the content of its model, template and rows.

Together these are the run's "identity". A fixed flag is one that a resume may not change, and a fingerprint
is a hash of content.
"""

import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.config.flags import dashed, flags_of
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.dialect import Dialect
from megatron_opdv.migrations.fingerprints import upgrade_fingerprint
from megatron_opdv.migrations.rows import dialect_entry
from megatron_opdv.migrations.run_folder import with_chat_template
from megatron_opdv.storage import Record

# The keys that hold a fingerprint, with what to tell the user when it differs.
_FINGERPRINT_CHANGES = {
    "hf_model": "--hf-model has other content",
    "teacher_hf_model": "--teacher-hf-model is another, or was added or removed",
    "data_path": "--data-path has other content",
    "chat_template": "--hf-model has another chat template or tokenizer",
}
_FIXED_FLAGS = [name for name, flag in flags_of(Settings).items() if flag.fixed]

FOR_RESUME = (*_FINGERPRINT_CHANGES, *_FIXED_FLAGS)  # the keys that must match to resume in the same folder
FOR_WEIGHTS = ("hf_model", "vision_encoder", "lora_rank", "lora_alpha", "lora_targets")  # and to --load


def identity(settings: Settings, model: str | None, data: str, template: str, dialect: Dialect) -> Record:
    """Return a run's identity, as its config.json and its checkpoints store it.

    The identity is all that a resume must leave unchanged: some flags, and hashes of the model and the data.

    Args:
        settings: Gives the flags that are declared `fixed`.
        model: The fingerprint of --hf-model. A dry run reads no weights, so it gives None.
        data: The fingerprint of --data-path.
        template: The fingerprint of the chat template and the tokenizer.
        dialect: How the rows are read.
    """
    fixed = {}
    for name in _FIXED_FLAGS:
        value = getattr(settings, name)
        fixed[name] = sorted(value) if isinstance(value, tuple) else value
    return fixed | {
        "hf_model": model,
        "teacher_hf_model": "",  # the planner fills it in if there is a frozen teacher
        "data_path": data,
        "chat_template": template,
        "bf16": settings.layout.bf16,
        **dialect_entry(dialect),
    }


def changes(stored: Record, current: Record, run: Path, names: Collection[str] = FOR_RESUME) -> list[str]:
    """Return a phrase for the user about each difference between two runs' fixed flags and content hashes.

    Args:
        stored: The identity that a run folder has stored. An imported model's has only `hf_model`.
        current: The identity of the command at hand.
        run: That run folder.
        names: The keys to compare.
    """
    if "chat_template" in names:
        stored = with_chat_template(stored, run / model_copy.FOLDER)
    found = []
    for name in names:
        if name not in stored or _is_same(name, stored[name], current[name]):
            continue
        if name in _FINGERPRINT_CHANGES:
            found.append(_FINGERPRINT_CHANGES[name])
        else:
            found.append(f"{dashed(name)} was {_describe(stored[name])} and is {_describe(current[name])}")
    return found


def _is_same(name: str, stored: Any, current: Any) -> bool:
    """Whether the stored and the current value of the key `name` in a run's identity count as equal."""
    if name in _FINGERPRINT_CHANGES and current is None:  # a dry run does not know it
        return True
    if name in ("hf_model", "teacher_hf_model"):
        # Earlier releases stored only the first part of a model's fingerprint. If that matches, it counts.
        stored = upgrade_fingerprint(stored, current)
    return bool(stored == current)


def _describe(value: Any) -> str:
    """Return a flag's value as a message shows it."""
    if value in (None, [], ""):
        return "not set"
    return textwrap.shorten(str(value), 120)
