"""Counts the floating-point operations of a step, for its model FLOPs utilisation.

A pack is a packed micro-batch. `model.flops.passes` is the cost of a forward and a backward pass together, in
units of the forward one.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.world import World
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.packing import Pack


class FlopCounter:
    """The useful work of one step.

    The language models' work follows from their packs. The work on images does not, as cached features are
    not computed again, so `Vision` reports the passes that it runs.

    Every rank counts the whole work of the tensor- and context-parallel ranks that it shares a pack with.
    """

    def __init__(self) -> None:
        self._flops = 0.0
        self._per_trained_token = 0.0  # the FLOPs of the student's LM head for one token

    def add_packs(self, model: VisionLanguageModel, packs: Sequence[Pack], trains: bool) -> None:
        """Count a pass of the language model over `packs`: forward, and backward too if it `trains`."""
        if trains:
            # The student's LM head runs only on tokens with a non-zero loss weight. `total` gets their count.
            self._per_trained_token = model.flops.passes * model.flops.head(1)
        if not model.post_process:  # the last stage counts the layers of all
            return
        for pack in packs:
            if pack.jobs:
                self._flops += model.flops.decoder(pack.segments, trains)
            # A teacher's head runs on every response token.
            if not trains:
                self._flops += model.flops.head(len(pack.labels))

    def add_encoder(self, model: VisionLanguageModel, prompts: Sequence[Prompt], encoded: Tensor) -> None:
        """Count the pass of the vision encoder that made `encoded` from the prompts' images."""
        for prompt in prompts:
            self._flops += model.flops.encoder(model.family.patches(prompt.pixels), encoded.requires_grad)

    def add_projector(self, model: VisionLanguageModel, encoded: Tensor, projected: Tensor) -> None:
        """Count the projector's pass from `encoded` to `projected` [levels, visual tokens, hidden]."""
        passes = 1
        if projected.requires_grad:
            passes = model.flops.passes
            if isinstance(model.projector, nn.Linear) and not encoded.requires_grad:
                passes -= 1  # a lone linear layer after a frozen encoder needs no gradient of its input
        self._flops += passes * model.flops.projector(projected.shape[1])

    def total(self, world: World, trained_tokens: float) -> float:
        """Return the operations of all ranks. Every rank calls this.

        Args:
            trained_tokens: The response tokens of all replicas that the student's head has run on.
        """
        sharing_ranks = world.dims.tensor.size() * world.dims.context.size
        (flops,) = world.all_reduce([self._flops / sharing_ranks])
        return flops + self._per_trained_token * trained_tokens
