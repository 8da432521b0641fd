"""What makes a run the same run: its fixed flags, and the content of its model, template and rows."""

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

_BY_CONTENT = {
    "hf_model": "--hf-model has other content",
    "teacher_hf_model": "--teacher-hf-model is another, or was added or removed",
    "data_path": "--data-path has other content",
    "chat_template": "--hf-model has another chat template or tokenizer",
}
_FIXED = {name: each.default for name, each in flags_of(Settings).items() if each.fixed}
# What --load into a new folder must still share.
FOR_WEIGHTS = "hf_model", "vision_encoder", "lora_rank", "lora_alpha", "lora_targets"


def identity(settings: Settings, model: str | None, data: str, template: str, dialect: Dialect) -> Record:
    """Given fingerprints. A dry run reads no weights, so it has none of the model."""
    fixed = {name: _stored(getattr(settings, name)) for name in _FIXED}
    return fixed | {
        "hf_model": model,
        "teacher_hf_model": "",
        "data_path": data,
        "chat_template": template,
        "bf16": settings.layout.bf16,
        **dialect_entry(dialect),
    }


def changes(
    before: Record, now: Record, run: Path, names: Collection[str] = (*_BY_CONTENT, *_FIXED)
) -> list[str]:
    """How `now` differs from what the folder `run` has stored."""
    if "chat_template" in names:
        before = with_chat_template(before, run / model_copy.FOLDER)
    return [
        _BY_CONTENT.get(name) or f"{dashed(name)} was {_shown(before[name])} and is {_shown(now[name])}"
        for name in names
        if name in before and not _is_same(name, before[name], now[name])
    ]


def _is_same(name: str, before: Any, now: Any) -> bool:
    if name in _BY_CONTENT and now is None:  # not known to a dry run
        return True
    if name in ("hf_model", "teacher_hf_model"):
        return bool(upgrade_fingerprint(before, now) == now)
    return bool(before == now)


def _shown(value: Any) -> str:
    return "not set" if value in (None, [], "") else textwrap.shorten(str(value), 120)


def _stored(value: Any) -> Any:
    return sorted(value) if isinstance(value, tuple) else value
