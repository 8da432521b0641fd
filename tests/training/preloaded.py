"""What the fork server imports once."""

from importlib import import_module

from megatron_opdv.quiet import quiet_megatron

quiet_megatron()
for name in ("megatron_opdv.arguments", "megatron_opdv.training.loop"):
    import_module(name)
for name in ("Qwen3VLForConditionalGeneration", "Qwen3VLProcessor", "Qwen2VLImageProcessor", "AutoProcessor"):
    getattr(import_module("transformers"), name)
