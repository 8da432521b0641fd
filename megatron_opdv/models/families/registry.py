"""Which family a Hugging Face config belongs to."""

from typing import Any

from megatron_opdv.models.families.base import Family
from megatron_opdv.models.families.qwen3_5 import Qwen35
from megatron_opdv.models.families.qwen3_vl import Qwen3Vl
from megatron_opdv.models.families.smolvlm import SmolVlm
from megatron_opdv.models.hub import FAMILIES

_CLASSES: dict[str, type[Family]] = {"smolvlm": SmolVlm, "qwen3_vl": Qwen3Vl, "qwen3_5": Qwen35}


def family_of(config: Any) -> Family:
    return _CLASSES[FAMILIES[config.model_type].removesuffix("_moe")](config)
