"""Vision-language models as Megatron modules."""
