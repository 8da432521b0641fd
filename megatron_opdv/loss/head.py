"""The student's head, chunk by chunk. Each chunk's gradients are taken while its logits still exist."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_opdv.loss.ops import LossTerms
from megatron_opdv.loss.products import add_hidden_gradient, add_weight_gradient, operand_dtype
from megatron_opdv.loss.shard import Scan, VocabShard


class HeadOutput(NamedTuple):
    """The loss, and detached float32 statistics of the tokens on which the head ran."""

    loss: Tensor  # a scalar, attached to the autograd graph
    rows: Tensor  # the indices of the tokens whose weight is not zero
    logprobs: Tensor  # of token_ids, [len(rows)]; empty if none were given
    entropy: Tensor  # over the whole vocabulary, [len(rows)]


# Takes a chunk's token indices, its token ids, its weights and its scan. It must be linear in the weights.
Objective = Callable[[Tensor, Tensor, Tensor, Scan], LossTerms]


def run_head(
    objective: Objective,
    shard: VocabShard,
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor | None,
    token_weights: Tensor,
    *,
    top_k: int,
    accumulate_main_grad: bool,
    sequence_parallel: bool,
) -> HeadOutput:
    """Run the output layer and `objective` on the tokens with a non-zero loss weight, a chunk at a time.

    Only one chunk's logits exist at a time, so the gradients are computed here too, before the next chunk
    overwrites them. The backward pass only scales the gradients and hands them to autograd.

    Args:
        objective: Turns a chunk's `Scan` (its log-sum-exp and top k logits) into losses and their gradient.
        shard: This rank's rows of `weight`.
        hidden: [tokens, hidden size], or with `sequence_parallel` this rank's equal part of the tokens.
        weight: The output layer's parameter, [padded vocabulary / ranks, hidden size].
        token_ids: [tokens], the token whose log-probability is wanted at each position, or None.
        token_weights: Each token's weight in the loss, [tokens].
        top_k: How many of the best ids `objective` needs. It may be 0.
        accumulate_main_grad: Whether to add the gradient of `weight` to `weight.main_grad` during this call.
        sequence_parallel: Whether `hidden` is split over the ranks.
    """
    needs_hidden_grad = torch.is_grad_enabled() and hidden.requires_grad
    needs_weight_grad = torch.is_grad_enabled() and weight.requires_grad
    into_main_grad = accumulate_main_grad and needs_weight_grad
    main_grad = getattr(weight, "main_grad", None)
    if into_main_grad and main_grad is None:
        raise ValueError("accumulate_main_grad needs weight.main_grad, which Megatron's DDP sets")

    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        # The host waits for the GPU while it selects the tokens, and never in the loop over chunks.
        tokens = len(token_weights)
        rows = token_weights.nonzero()[:, 0]
        ids = torch.zeros_like(rows) if token_ids is None else shard.checked_ids(token_ids[rows])
        weights = token_weights[rows].float()
        dtype = operand_dtype(weight.device, weight.dtype)
        loss_scale = _float16_loss_scale(weights) if dtype == torch.float16 else 1.0
        weights = weights * loss_scale
        states = shard.gather_hidden("the student's hidden", hidden, tokens, sequence_parallel)[rows]

        state_grad = torch.zeros_like(states, dtype=torch.float32) if needs_hidden_grad else None
        weight_grad = None
        if needs_weight_grad:
            weight_grad = main_grad if into_main_grad else weights.new_zeros(weight.shape)
        width = len(shard.weight)  # 0 if this rank holds only padding
        takes_gradients = width > 0 and (needs_hidden_grad or needs_weight_grad)

        losses = torch.empty_like(weights)
        logprobs = torch.empty_like(weights)
        entropy = torch.empty_like(weights)
        for chunk in shard.chunks(len(rows)):
            logits = shard.logits(states[chunk])
            scan = shard.scan(logits, ids[chunk], top_k)
            terms = objective(rows[chunk], ids[chunk], weights[chunk], scan)
            losses[chunk] = terms.losses
            logprobs[chunk] = scan.logprobs
            entropy[chunk] = scan.entropy
            if not takes_gradients:
                continue
            gradient = _product_gradient(shard, logits, scan, terms, dtype)
            if state_grad is not None:
                add_hidden_gradient(state_grad[chunk], gradient, shard.weight, factor=1 / loss_scale)
            if weight_grad is not None:
                add_weight_gradient(weight_grad[:width], gradient, states[chunk], factor=1 / loss_scale)

        hidden_grad = None
        if state_grad is not None:
            hidden_grad = _scatter_hidden_grad(shard, state_grad, rows, tokens, sequence_parallel)

    computed = _Computed(losses.sum() / loss_scale, hidden_grad, None if into_main_grad else weight_grad)
    loss = _AttachGradients.apply(hidden, weight, computed, into_main_grad)
    if token_ids is None:
        logprobs = logprobs[:0]
    return HeadOutput(loss, rows, logprobs, entropy)


def _product_gradient(
    shard: VocabShard, logits: Tensor, scan: Scan, terms: LossTerms, dtype: torch.dtype
) -> Tensor:
    """The gradient of a chunk's logits before any cap, [rows, width] in `dtype`. It overwrites `logits`."""
    slopes = shard.cap_slopes(logits)
    # Writing over the logits saves a second buffer of their size.
    gradient = shard.ops.write_gradient(logits, shard.vocab_start, scan.lse, terms, dtype)
    return gradient if slopes is None else gradient.mul_(slopes)


def _float16_loss_scale(weights: Tensor) -> float:
    """Return a power of two that scales the largest token weight to about 64.

    Without it, the logits' gradients would underflow in float16.
    """
    largest = float(weights.abs().max()) if len(weights) else 1.0
    _, exponent = math.frexp(largest)
    return 2.0 ** min(6 - exponent, 100)  # 64 is 2**6; the cap keeps the scale finite in float32


def _scatter_hidden_grad(
    shard: VocabShard, state_grad: Tensor, rows: Tensor, tokens: int, sequence_parallel: bool
) -> Tensor:
    """Return the hidden states' gradient [tokens, hidden size], which is zero except at the indices `rows`.

    `state_grad` [len(rows), hidden size] comes from this rank's shard of the vocabulary, and is summed over
    the ranks.

    With `sequence_parallel`, only this rank's part of the tokens is returned.
    """
    hidden_grad = state_grad.new_zeros(tokens, state_grad.shape[1])
    hidden_grad.index_copy_(0, rows, shard.all_reduce_sum(state_grad))
    if not sequence_parallel:
        return hidden_grad
    local_tokens = tokens // shard.ranks
    return hidden_grad.narrow(0, shard.rank * local_tokens, local_tokens).clone()


class _Computed(NamedTuple):
    """A loss and its float32 gradients. Being in a tuple keeps autograd from taking them as inputs."""

    loss: Tensor
    hidden_grad: Tensor | None
    weight_grad: Tensor | None


class _AttachGradients(torch.autograd.Function):
    """Attaches a loss to the autograd graph, with gradients that are already computed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, computed: _Computed, into_main_grad: bool
    ) -> Tensor:
        """Keep the gradients for `backward`, and return the loss."""
        ctx.save_for_backward(computed.hidden_grad, computed.weight_grad)
        ctx.hidden_dtype = hidden.dtype
        ctx.weight_dtype = weight.dtype
        ctx.main_grad_owner = weight if into_main_grad else None
        return computed.loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the kept gradients, times the scalar `loss_grad`, in their inputs' types.

        If the weight's gradient is already in its `main_grad`, the weight gets zeros, and `loss_grad` must
        be 1, because what was added can no longer be scaled.
        """
        hidden_grad, weight_grad = ctx.saved_tensors
        if hidden_grad is not None:
            hidden_grad = _scaled(hidden_grad, loss_grad, ctx.hidden_dtype)
        if weight_grad is not None:
            weight_grad = _scaled(weight_grad, loss_grad, ctx.weight_dtype)

        # This is the LM head's weight if its gradient went straight into its `main_grad`, and else None.
        weight = ctx.main_grad_owner
        if weight is not None:
            message = "with accumulate_main_grad, scale token_weights, not the loss"
            torch._assert_async(loss_grad == 1, message)
            if hasattr(weight, "grad_added_to_main_grad"):
                weight.grad_added_to_main_grad = True
            # DDP's hook wants some gradient, and adds it if the weight is tied (zero_out_wgrad).
            # Megatron's fused embedding returns the same thing: a true zero with no storage.
            weight_grad = torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
        return hidden_grad, weight_grad, None, None


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad * factor` as `dtype`, in one pass."""
    if factor.is_cpu and factor == 1:  # saves a copy; on a GPU, asking would stall the host
        return grad.to(dtype)
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))
