"""What `opdv bench loss` times. Each contender does one forward and backward pass on the same input."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megatron_opdv.loss import distill, products, score_tokens, topk_jsd
from megatron_opdv.loss.formula import plain_jsd
from megatron_opdv.loss.ops import Ops
from megatron_opdv.loss.shard import VocabShard


def _formula(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, weights: Tensor, k: int
) -> Tensor:
    """Return the sum of each token's top-`k` JSD times its entry in `weights`, from whole logits.

    `hidden` is [tokens, hidden size], `weight` is the LM head's [vocabulary, hidden size], and `weights` is
    [tokens]. The teacher's tensors have the same shapes as the student's.
    """
    logits = (hidden @ weight.T).float()
    top_ids = logits.detach().topk(k).indices
    teacher_logits = (teacher_hidden @ teacher_weight.T).float()
    return (weights * plain_jsd(logits, teacher_logits, top_ids, alpha=0.5)).sum()


@cache
def _compiled(name: str) -> Callable[..., Tensor]:
    """Return the compiled loss "formula" or "liger". Each is made once, so that it compiles once."""
    if name == "formula":
        return torch.compile(_formula)
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    return LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)


class Contenders:
    """Random inputs of the loss, and a method for each implementation that is timed on them."""

    def __init__(
        self, tokens: int, hidden_size: int, vocab: int, top_k: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Draw the hidden states and LM-head weights of a student, and of a teacher that is close to it.

        Every other token has a loss weight of 1, and the rest have 0.
        """
        generator = torch.Generator(device).manual_seed(0)

        def normal(rows: int, std: float) -> Tensor:
            return torch.randn(rows, hidden_size, generator=generator, device=device, dtype=dtype).mul_(std)

        self.device = device
        self.top_k = min(top_k, vocab)
        self.hidden = normal(tokens, std=3).requires_grad_()
        self.weight = normal(vocab, std=hidden_size**-0.5).requires_grad_()
        self.teacher_hidden = self.hidden.detach() + normal(tokens, std=1)
        self.teacher_weight = self.weight.detach().clone()
        self.loss_inputs = (self.hidden, self.weight, self.teacher_hidden, self.teacher_weight)
        self.token_weights = 1.0 - torch.arange(tokens, device=device) % 2
        # The indices of the tokens with a non-zero loss weight
        self.weighted_indices = self.token_weights.nonzero()[:, 0]
        self.token_ids = torch.zeros(tokens, dtype=torch.long, device=device)
        self.teacher_lse, _ = score_tokens(self.teacher_hidden, self.teacher_weight, self.token_ids)
        # The float32 gradient buffer that Megatron's DDP gives each parameter.
        self.weight.main_grad = torch.zeros_like(self.weight, dtype=torch.float32)  # type: ignore[attr-defined]

    def ours(self) -> None:
        """Run the forward and backward pass of the public `topk_jsd`."""
        self._backward(topk_jsd(*self.loss_inputs, self.token_weights, top_k=self.top_k))

    def ours_in_training(self) -> None:
        """Run our loss as the trainer does: with the teacher's log-sum-exp known, and into `main_grad`."""
        output = distill(
            *self.loss_inputs,
            self.token_weights,
            top_k=self.top_k,
            teacher_lse=self.teacher_lse,
            accumulate_main_grad=True,
        )
        self._backward(output.loss)

    @torch.no_grad()
    def floor(self) -> None:
        """Run only the loss's four matrix products, which give a lower bound on its time.

        They are the student's logits, the teacher's logits, and the gradients of the hidden states and of the
        LM head's weight. As in the loss, they cover only the tokens with a non-zero loss weight.
        """
        hidden = self.hidden[self.weighted_indices]
        teacher_hidden = self.teacher_hidden[self.weighted_indices]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(self.weight, dtype=torch.float32)
        shard = VocabShard(self.weight, vocab_size=None, group=None, ops=Ops())
        dtype = products.operand_dtype(hidden.device, hidden.dtype)
        for chunk in shard.chunks(len(hidden)):
            logits = shard.logits(hidden[chunk])
            # The teacher's logits overwrite the student's. Only the time matters, not the values.
            products.write_logits(logits, teacher_hidden[chunk], self.teacher_weight)
            # Reinterpret the float32 buffer as `dtype`, to get a stand-in for the logits' gradient without a
            # conversion that would be timed too.
            gradient = logits.view(dtype)[:, : logits.shape[1]]
            products.add_hidden_gradient(hidden_grad[chunk], gradient, shard.weight, factor=1)
            products.add_weight_gradient(weight_grad, gradient, hidden[chunk], factor=1)

    def eager(self) -> None:
        """Run the forward and backward pass of the plain PyTorch loss, on the whole logits of all tokens."""
        self._backward(_formula(*self.loss_inputs, self.token_weights, self.top_k))

    def eager_on_trusted(self) -> None:
        """Run the plain PyTorch loss, forward and backward, on the tokens with a non-zero loss weight."""
        loss = _formula(
            self.hidden[self.weighted_indices],
            self.weight,
            self.teacher_hidden[self.weighted_indices],
            self.teacher_weight,
            self.token_weights[self.weighted_indices],
            self.top_k,
        )
        self._backward(loss)

    def compiled(self) -> None:
        """Run the plain PyTorch loss on all tokens, forward and backward, under `torch.compile`."""
        self._backward(_compiled("formula")(*self.loss_inputs, self.token_weights, self.top_k))

    def liger(self) -> None:
        """Run Liger's JSD. It has no top K and no token weights, so it takes the whole vocabulary, masked."""
        labels = self.token_ids.masked_fill(self.token_weights == 0, -100)  # Liger ignores the label -100
        self._backward(_compiled("liger")(*self.loss_inputs, labels))

    def _backward(self, loss: Tensor) -> None:
        torch.autograd.grad(loss, (self.hidden, self.weight))
