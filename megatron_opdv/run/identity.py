"""What makes a run the same run: its fixed flags, and the content of its model, template and rows."""

import textwrap
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.config.flags import dashed, flags_of
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError
from megatron_opdv.models.fingerprint import is_same_model
from megatron_opdv.storage import Record

_BY_CONTENT = {
    "hf_model": "--hf-model has other content",
    "teacher_hf_model": "--teacher-hf-model is another, or was added or removed",
    "data_path": "--data-path has other content",
    "chat_template": "--hf-model has another chat template or tokenizer",
}
REAL_CHATS = "real_chats"  # false, or absent, where system messages are pasted into the question
_FIXED = {name: each.default for name, each in flags_of(Settings).items() if each.fixed}
# What --load into a new folder must still share.
FOR_WEIGHTS = "hf_model", "vision_encoder", "lora_rank", "lora_alpha", "lora_targets"


def identity(settings: Settings, model: str | None, data: str, template: str, first_release: bool) -> Record:
    """Given fingerprints. A dry run reads no weights, so it has none of the model."""
    fixed = {name: _stored(getattr(settings, name)) for name in _FIXED}
    return fixed | {
        "hf_model": model,
        "teacher_hf_model": "",
        "data_path": data,
        "chat_template": template,
        "bf16": settings.layout.bf16,
        REAL_CHATS: not first_release,
    }


def changes(
    before: Record, now: Record, run: Path, names: Collection[str] = (*_BY_CONTENT, *_FIXED)
) -> list[str]:
    """How `now` differs from what the folder `run` has stored."""
    if "data_path" in before:  # an imported model has no identity but its weights'
        before = (
            {name: _stored(default) for name, default in _FIXED.items()} | {"teacher_hf_model": ""} | before
        )
        if "chat_template" in names and "chat_template" not in before:
            with suppress(UserError):  # the first release kept the template, but not its hash
                before["chat_template"] = PromptBuilder(run / model_copy.FOLDER).fingerprint
    return [
        _BY_CONTENT.get(name) or f"{dashed(name)} was {_shown(before[name])} and is {_shown(now[name])}"
        for name in names
        if name in before and not _is_same(name, before[name], now[name])
    ]


def _is_same(name: str, before: Any, now: Any) -> bool:
    if name in _BY_CONTENT and now is None:  # not known to a dry run
        return True
    if name in ("hf_model", "teacher_hf_model"):
        return is_same_model(before, now)
    return bool(before == now)


def _shown(value: Any) -> str:
    return "not set" if value in (None, [], "") else textwrap.shorten(str(value), 120)


def _stored(value: Any) -> Any:
    return sorted(value) if isinstance(value, tuple) else value
