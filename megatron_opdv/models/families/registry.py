"""The one table of model families. A family's file is imported only when a model needs it."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_opdv.models.families.base import Family

# From the `model_type` in a config.json to the class of its family.
FAMILIES = {
    "smolvlm": "megatron_opdv.models.families.smolvlm:SmolVlm",
    "idefics3": "megatron_opdv.models.families.smolvlm:SmolVlm",
    "qwen2_5_vl": "megatron_opdv.models.families.qwen2_5_vl:Qwen25Vl",
    "qwen3_vl": "megatron_opdv.models.families.qwen3_vl:Qwen3Vl",
    "qwen3_vl_moe": "megatron_opdv.models.families.qwen3_vl:Qwen3VlMoe",
    "qwen3_5": "megatron_opdv.models.families.qwen3_5:Qwen35",
    "qwen3_5_moe": "megatron_opdv.models.families.qwen3_5:Qwen35Moe",
    "gemma3": "megatron_opdv.models.families.gemma3:Gemma3",
    "gemma4": "megatron_opdv.models.families.gemma4:Gemma4",
    "gemma4_unified": "megatron_opdv.models.families.gemma4_unified:Gemma4Unified",
}


def family_class(model_type: str) -> type[Family]:
    """Return the class that is registered for a `model_type`. This does not import Megatron."""
    return resolve_name(FAMILIES[model_type])


def family_of(config: Any) -> Family:
    """Return the family of a Hugging Face config.

    Raises:
        UserError: If the config has a setting that the family cannot train.
    """
    return family_class(config.model_type)(config)


def family_names() -> list[str]:
    """Return each registered family's name, once. A name is also a `model_type` of that family."""
    return list(dict.fromkeys(family_class(model_type).name for model_type in FAMILIES))


def supported_titles() -> str:
    """Return the families' names for a message, such as "SmolVLM, Qwen3-VL or Qwen3.5"."""
    *titles, last_title = dict.fromkeys(family_class(model_type).title for model_type in FAMILIES)
    return f"{', '.join(titles)} or {last_title}"
