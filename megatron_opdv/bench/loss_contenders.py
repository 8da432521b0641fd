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
    """Return the weighted sum of the top-`k` JSD, from whole logits. The tensors are those of `topk_jsd`."""
    logits = (hidden @ weight.T).float()
    top_ids = logits.detach().topk(k).indices
    teacher_logits = (teacher_hidden @ teacher_weight.T).float()
    return (weights * plain_jsd(logits, teacher_logits, top_ids, 0.5)).sum()


@cache
def _compiled(name: str) -> Callable[..., Tensor]:
    """Return the compiled loss "formula" or "liger". Each is made once, so that it compiles once."""
    if name == "formula":
        return torch.compile(_formula)
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    return LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)


class Contenders:
    """Random inputs of the loss, of which every other token is trusted, and a method for each contender."""

    def __init__(
        self, tokens: int, hidden_size: int, vocab: int, top_k: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(rows: int, std: float) -> Tensor:
            return torch.randn(rows, hidden_size, generator=generator, device=device, dtype=dtype).mul_(std)

        self.device = device
        self.top_k = min(top_k, vocab)
        self.hidden = normal(tokens, 3).requires_grad_()
        self.weight = normal(vocab, hidden_size**-0.5).requires_grad_()
        self.teacher_hidden = self.hidden.detach() + normal(tokens, 1)
        self.teacher_weight = self.weight.detach().clone()
        self.heads = (self.hidden, self.weight, self.teacher_hidden, self.teacher_weight)
        self.token_weights = 1.0 - torch.arange(tokens, device=device) % 2
        self.trusted = self.token_weights.nonzero()[:, 0]  # the indices of the tokens that have weight
        self.token_ids = torch.zeros(tokens, dtype=torch.long, device=device)
        self.teacher_lse, _ = score_tokens(self.teacher_hidden, self.teacher_weight, self.token_ids)
        self.weight.main_grad = torch.zeros_like(self.weight, dtype=torch.float32)  # type: ignore[attr-defined]

    def ours(self) -> None:
        """Run the public `topk_jsd`."""
        self._backward(topk_jsd(*self.heads, self.token_weights, top_k=self.top_k))

    def ours_in_training(self) -> None:
        """Run our loss as the trainer does: with the teacher's log-sum-exp known, and into `main_grad`."""
        output = distill(
            *self.heads,
            self.token_weights,
            top_k=self.top_k,
            teacher_lse=self.teacher_lse,
            accumulate_main_grad=True,
        )
        self._backward(output.loss)

    @torch.no_grad()
    def floor(self) -> None:
        """Run the four matrix products on the trusted tokens, by our routines, with nothing between them."""
        hidden = self.hidden[self.trusted]
        teacher_hidden = self.teacher_hidden[self.trusted]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.zeros_like(self.weight, dtype=torch.float32)
        shard = VocabShard(self.weight, None, None, Ops())
        dtype = products.operand_dtype(hidden.device, hidden.dtype)
        for chunk in shard.chunks(len(hidden)):
            logits = shard.logits(hidden[chunk])
            products.write_logits(logits, teacher_hidden[chunk], self.teacher_weight)
            gradient = logits.view(dtype)[:, : logits.shape[1]]  # any values will do
            products.add_hidden_gradient(hidden_grad[chunk], gradient, shard.weight, 1)
            products.add_weight_gradient(weight_grad, gradient, hidden[chunk], 1)

    def eager(self) -> None:
        """Run the formula on all tokens."""
        self._backward(_formula(*self.heads, self.token_weights, self.top_k))

    def eager_on_trusted(self) -> None:
        """Run the formula on the trusted tokens only."""
        loss = _formula(
            self.hidden[self.trusted],
            self.weight,
            self.teacher_hidden[self.trusted],
            self.teacher_weight,
            self.token_weights[self.trusted],
            self.top_k,
        )
        self._backward(loss)

    def compiled(self) -> None:
        """Run the formula on all tokens, under `torch.compile`."""
        self._backward(_compiled("formula")(*self.heads, self.token_weights, self.top_k))

    def liger(self) -> None:
        """Run Liger's JSD. It has no top K and no token weights, so it takes the whole vocabulary, masked."""
        labels = self.token_ids.masked_fill(self.token_weights == 0, -100)
        self._backward(_compiled("liger")(*self.heads, labels))

    def _backward(self, loss: Tensor) -> None:
        torch.autograd.grad(loss, (self.hidden, self.weight))
