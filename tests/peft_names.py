"""PEFT's classes for the tests. Importing PEFT by itself has bitsandbytes download code on some CPUs."""

from megatron_opdv.models.layers.four_bit import bitsandbytes_functions

bitsandbytes_functions()

from peft import LoraConfig, PeftModel, get_peft_model  # noqa: E402

__all__ = ["LoraConfig", "PeftModel", "get_peft_model"]
