"""What the fork server does once, so that each process starts seconds sooner."""

import gc
from importlib import import_module

from megatron_opdv.quiet import quiet_megatron

# transformers imports a class's module only when the class is first named.
TRANSFORMERS_CLASSES = [
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLProcessor",
    "Qwen2VLImageProcessor",
    "AutoProcessor",
    "Qwen3VLMoeConfig",
    "Qwen3_5MoeConfig",
    "Qwen3_5ForConditionalGeneration",
    "Idefics3ForConditionalGeneration",
    "Idefics3Processor",
]

quiet_megatron()
import_module("megatron_opdv.training.loop")
import_module("megatron_opdv.config.parser").read_flags([])
import_module("torch.distributed.run")
for name in TRANSFORMERS_CLASSES:
    getattr(import_module("transformers"), name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("qwen3_vl")
gc.freeze()  # so that a child's collections neither scan nor copy what was imported
