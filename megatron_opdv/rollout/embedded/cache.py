"""The memory that the layers' caches take while responses are drawn."""

from typing import NamedTuple

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families.base import Family


class CacheSize(NamedTuple):
    """The bytes of the decoding cache on one rank of the fullest pipeline stage."""

    token: float  # for each token of a prompt or a response: its keys and values
    state: float  # for each response, whatever its length: its recurrent states

    @staticmethod
    def of(family: Family, layout: Layout) -> "CacheSize":
        """Add up the caches of a model's layers, as `layout` spreads them over ranks."""
        token_bytes = 0
        state_bytes = 0
        for stage in layout.stages(len(family.layers)):
            caches = [family.layers[layer].cache_bytes(layout) for layer in stage]
            token_bytes = max(token_bytes, sum(cache.per_token for cache in caches))
            state_bytes = max(state_bytes, sum(cache.per_sequence for cache in caches))
        ranks = layout.tensor_model_parallel_size
        return CacheSize(token_bytes / ranks, state_bytes / ranks)

    def group(self, prompt: int, responses: int, capacity: int) -> float:
        """Return the bytes for a prompt of `prompt` tokens and its `responses`, of `capacity` tokens each."""
        tokens = prompt + responses * capacity
        return self.token * tokens + self.state * responses
