"""What all ways of pushing weights to a server share.

Each server carries a stamp in vLLM's weight version. It is taken off before the first tensor changes and
put on after the caches are reset, and a restart loses it. So a server with a stamp has had a whole push.

To push is to send the student's new weights to a running server. A stamp is a unique string for one push.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.server import Server, TransientError

if TYPE_CHECKING:
    from torch import Tensor

type Bucket = list[tuple[str, Tensor]]

UNTOUCHED = "default"  # vLLM's weight version until someone sets one
LOADING = "opdv-loading"  # the weight version during a push, and after one that broke off
STAMP_PREFIX = "opdv:"
ADAPTER = "opdv-adapter"  # the adapter's name; a stamp that ends with it says that the model is unchanged


class WeightTransport(Protocol):
    """One way for weights to reach the servers."""

    def push(self, weights: Weights, stamp: str) -> None:
        """Read the weights once. Each server must get `begin_push`, then the weights, then `finish_push`."""

    def close(self) -> None:
        """Free what the transport holds between pushes."""


def new_stamp(version: int) -> str:
    """Return a weight version (a stamp) for `version` updates. A random part tells it from another run's."""
    return f"{STAMP_PREFIX}{version}-{secrets.token_hex(4)}"


async def read_stamp(server: Server) -> str:
    """Return the server's weight version: a stamp, UNTOUCHED or LOADING."""
    info = await server.call("/weight_info")
    return str(info.get("weight_version"))


async def begin_push(server: Server) -> None:
    """Before new weights are sent: set the server's weight version to LOADING, and pause it."""
    await server.call("/update_weight_version", {"new_version": LOADING})
    # This ends any request that we gave up on, and lets the reload borrow the KV cache's memory.
    await server.call("/pause?mode=abort", {})


async def finish_push(server: Server, stamp: str) -> None:
    """After new weights are sent: reset the server's caches, resume it, and set its version to `stamp`."""
    reset = await server.call("/reset_prefix_cache?reset_running_requests=true", {})
    if not reset.get("success"):
        raise TransientError(f"{server.url} could not reset its prefix cache")
    await server.call("/reset_mm_cache", {})
    await server.call("/reset_encoder_cache", {})
    await server.call("/resume", {})
    await server.call("/update_weight_version", {"new_version": stamp})


def with_tied_head(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of a tied model, with the embedding once more under the LM head's name.

    vLLM reloads a tied head as a layer of its own, and may keep a packed copy of it.
    """
    for name, tensor in weights:
        if name != "lm_head.weight":
            yield name, tensor
        if name.startswith("model.") and name.endswith(".embed_tokens.weight"):
            yield "lm_head.weight", tensor


def buckets(weights: Weights, limit: float) -> Iterator[Bucket]:
    """Yield the weights in order, in lists of at most `limit` bytes. A larger tensor goes alone.

    The same list is emptied and filled again, so that one bucket's tensors are freed before the next's.
    """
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
