"""One of transformers' own vision models as the encoder, whole on each rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.encoders.base import Encoder

# From the vision model and one prompt's image tensors to that prompt's [visual tokens, width].
type EncodePrompt = Callable[[Any, dict[str, Tensor]], Tensor]


class ReplicatedEncoder(Encoder):
    """Every tensor rank and context rank holds all the weights, and encodes all the images.

    The parameters of `model` are named `encoder.model.*`; `replicated_module_rules` gives their weight map.

    Args:
        model: A transformers model in the run's dtype. Its weights are loaded later.
        encode_prompt: Calls it. The tensors that it gets are on the model's device.
        layout: The run's layout.
    """

    def __init__(self, model: Any, encode_prompt: EncodePrompt, layout: Layout) -> None:
        super().__init__()
        self.model = model
        self._encode_prompt = encode_prompt
        if layout.recompute_granularity == "full":
            model.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(
        self, pixels: list[dict[str, Tensor]], context: ContextParallel = NO_CONTEXT_PARALLEL
    ) -> Tensor:
        """Encode all the prompts' images, and return [1, this context rank's visual tokens, width]."""
        device = self.model.device
        tokens = []
        for prompt in pixels:
            inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in prompt.items()}
            tokens.append(self._encode_prompt(self.model, inputs))
        return context.shard(torch.cat(tokens))[None]

    def set_recomputed_layers(self, count: int) -> None:
        """Leave transformers' gradient checkpointing on for the first `count` layers only."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = index < count
