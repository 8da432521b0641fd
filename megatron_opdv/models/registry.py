"""Which family a Hugging Face config belongs to."""

from typing import Any

from megatron_opdv.hub import FAMILIES
from megatron_opdv.models.family import Family
from megatron_opdv.models.qwen3_5 import Qwen35
from megatron_opdv.models.qwen3_vl import Qwen3Vl
from megatron_opdv.models.smolvlm import SmolVlm

_CLASSES: dict[str, type[Family]] = {"smolvlm": SmolVlm, "qwen3_vl": Qwen3Vl, "qwen3_5": Qwen35}


def family_of(config: Any) -> Family:
    return _CLASSES[FAMILIES[config.model_type]](config)
