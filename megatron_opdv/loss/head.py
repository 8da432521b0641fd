"""The student's head, chunk by chunk. Each chunk's gradients are taken while its logits still exist."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_opdv.loss.ops import Terms
from megatron_opdv.loss.products import add_hidden_gradient, add_weight_gradient, operand_dtype
from megatron_opdv.loss.shard import Scan, VocabShard


class HeadOutput(NamedTuple):
    """The loss, and detached float32 figures for the rows on which the head ran."""

    loss: Tensor
    rows: Tensor  # indices of the tokens whose weight is not zero
    logprobs: Tensor  # of token_ids; empty if none were given
    entropy: Tensor  # over the whole vocabulary


# Takes a chunk's token indices, its token ids, its weights and its scan. Linear in the weights.
Objective = Callable[[Tensor, Tensor, Tensor, Scan], Terms]


def run_head(
    objective: Objective,
    shard: VocabShard,
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor | None,
    token_weights: Tensor,
    top_k: int,
    accumulate_main_grad: bool,
    sequence_parallel: bool,
) -> HeadOutput:
    wants_hidden, wants_weight = (torch.is_grad_enabled() and t.requires_grad for t in (hidden, weight))
    into_main_grad = accumulate_main_grad and wants_weight
    if into_main_grad and getattr(weight, "main_grad", None) is None:
        raise ValueError("accumulate_main_grad needs weight.main_grad, which Megatron's DDP sets")

    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        # The host waits for the GPU in the next two lines, and never in the loop over chunks.
        rows = token_weights.nonzero()[:, 0]
        ids = torch.zeros_like(rows) if token_ids is None else shard.checked_ids(token_ids[rows])
        weights = token_weights[rows].float()
        dtype = operand_dtype(weight.device, weight.dtype)
        boost = _boost(weights) if dtype == torch.float16 else 1.0
        weights = weights * boost
        states = shard.states("the student's hidden", hidden, len(token_weights), sequence_parallel)[rows]

        state_grad = torch.zeros_like(states, dtype=torch.float32) if wants_hidden else None
        weight_grad = None
        if wants_weight:
            weight_grad = weight.main_grad if into_main_grad else weights.new_zeros(weight.shape)  # type: ignore[attr-defined]
        losses, logprobs, entropy = (torch.empty_like(weights) for _ in range(3))
        for chunk in shard.chunks(len(rows)):
            logits = shard.logits(states[chunk])
            scan = shard.scan(logits, ids[chunk], top_k)
            terms = objective(rows[chunk], ids[chunk], weights[chunk], scan)
            losses[chunk], logprobs[chunk], entropy[chunk] = terms.losses, scan.logprobs, scan.entropy
            if not ((wants_hidden or wants_weight) and len(shard.weight)):
                continue
            gradient = shard.ops.write_gradient(logits, shard.first, scan.lse, terms, dtype)
            if state_grad is not None:
                add_hidden_gradient(state_grad[chunk], gradient, shard.weight, 1 / boost)
            if weight_grad is not None:
                add_weight_gradient(weight_grad[: len(shard.weight)], gradient, states[chunk], 1 / boost)

        hidden_grad = None
        if state_grad is not None:
            hidden_grad = state_grad.new_zeros(len(token_weights), hidden.shape[1])
            hidden_grad.index_copy_(0, rows, shard.add_up(state_grad))
            if sequence_parallel:
                hidden_grad = hidden_grad.narrow(0, shard.rank * len(hidden), len(hidden)).clone()

    ready = (losses.sum() / boost, hidden_grad, None if into_main_grad else weight_grad)
    loss = _Attach.apply(hidden, weight, ready, into_main_grad)
    return HeadOutput(loss, rows, logprobs[:0] if token_ids is None else logprobs, entropy)


def _boost(weights: Tensor) -> float:
    """A power of two that scales the largest weight to about 64, so float16 gradients do not underflow."""
    largest = float(weights.abs().max()) if len(weights) else 1.0
    return 2.0 ** min(6 - math.frexp(largest)[1], 100)


class _Attach(torch.autograd.Function):
    """Attaches a loss to the autograd graph, with gradients that are already computed."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ready: Any, into_main_grad: bool) -> Tensor:
        loss, hidden_grad, weight_grad = ready
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.dtypes = hidden.dtype, weight.dtype
        ctx.main_grad_owner = weight if into_main_grad else None
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = (
            None if grad is None else _scaled(grad, factor, dtype)
            for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        if (weight := ctx.main_grad_owner) is not None:
            torch._assert_async(factor == 1, "with accumulate_main_grad, scale token_weights, not the loss")
            if hasattr(weight, "grad_added_to_main_grad"):
                weight.grad_added_to_main_grad = True
            # DDP's hook wants some gradient, and adds it if the weight is tied (zero_out_wgrad).
            # Megatron's fused embedding returns the same thing: a true zero with no storage.
            weight_grad = torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
        return hidden_grad, weight_grad, None, None


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if factor.is_cpu and factor == 1:  # saves a copy; on a GPU, asking would stall the host
        return grad.to(dtype)
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))
