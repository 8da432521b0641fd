"""What all ways of pushing weights to a server share.

Each server carries a stamp in vLLM's weight version. It is taken off before the first tensor changes and
put on after the caches are reset, and a restart loses it. So a stamp vouches for a whole push.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.servers import PassingError, Server

if TYPE_CHECKING:
    from torch import Tensor

type Bucket = list[tuple[str, Tensor]]

UNTOUCHED = "default"  # vLLM's version until someone sets one
LOADING = "opdv-loading"
STAMP_PREFIX = "opdv:"
ADAPTER = "opdv-adapter"  # its name; a stamp that ends with it says that the model itself is unchanged


class WeightTransport(Protocol):
    """One way for weights to reach the servers."""

    def push(self, weights: Weights, stamp: str) -> None:
        """Read the weights once. Each server must get `begin`, then the weights, then `finish`."""

    def close(self) -> None: ...


async def read_stamp(server: Server) -> str:
    return str((await server.call("/weight_info")).get("weight_version"))


async def begin(server: Server) -> None:
    await server.call("/update_weight_version", {"new_version": LOADING})
    # This ends any request that we gave up on, and lets the reload borrow the KV cache's memory.
    await server.call("/pause?mode=abort", {})


async def finish(server: Server, stamp: str) -> None:
    if not (await server.call("/reset_prefix_cache?reset_running_requests=true", {})).get("success"):
        raise PassingError(f"{server.url} could not reset its prefix cache")
    await server.call("/reset_mm_cache", {})
    await server.call("/reset_encoder_cache", {})
    await server.call("/resume", {})
    await server.call("/update_weight_version", {"new_version": stamp})


def with_tied_head(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """vLLM reloads a tied head as a layer of its own, and may keep a packed copy of it. So send it too."""
    for name, tensor in weights:
        if name != "lm_head.weight":
            yield name, tensor
        if name.startswith("model.") and name.endswith(".embed_tokens.weight"):
            yield "lm_head.weight", tensor


def buckets(weights: Weights, limit: float) -> Iterator[Bucket]:
    """Runs of at most `limit` bytes; a larger tensor goes alone. Each is emptied before the next."""
    bucket: Bucket = []
    size = 0
    for name, tensor in weights:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket.clear()
            size = 0
        bucket.append((name, tensor.detach()))
        size += tensor.nbytes
    if bucket:
        yield bucket
