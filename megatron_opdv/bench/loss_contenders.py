"""What `opdv bench loss` times. Each contender does one forward and backward pass on the same input."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from megatron_opdv.loss import distill, products, score_tokens, topk_jsd
from megatron_opdv.loss.formula import plain_jsd
from megatron_opdv.loss.ops import Ops
from megatron_opdv.loss.shard import VocabShard


def _formula(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, weights: Tensor, k: int
) -> Tensor:
    logits = (hidden @ weight.T).float()
    top_ids = logits.detach().topk(k).indices
    return (weights * plain_jsd(logits, (teacher_hidden @ teacher_weight.T).float(), top_ids, 0.5)).sum()


@cache
def _compiled(name: str) -> Callable[..., Tensor]:
    if name == "formula":
        return torch.compile(_formula)
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    return LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0)


class Contenders:
    def __init__(
        self, tokens: int, size: int, vocab: int, top_k: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def draw(rows: int, spread: float) -> Tensor:
            return torch.randn(rows, size, generator=generator, device=device, dtype=dtype).mul_(spread)

        self.hidden, self.weight = draw(tokens, 3).requires_grad_(), draw(vocab, size**-0.5).requires_grad_()
        self.teacher_hidden = self.hidden.detach() + draw(tokens, 1)
        self.teacher_weight = self.weight.detach().clone()
        self.weights = 1.0 - torch.arange(tokens, device=device) % 2  # half are trusted
        self.rows = self.weights.nonzero()[:, 0]
        self.ids = torch.zeros(tokens, dtype=torch.long, device=device)
        self.top_k = min(top_k, vocab)
        self.tensors = self.hidden, self.weight, self.teacher_hidden, self.teacher_weight
        self.teacher_lse = score_tokens(self.teacher_hidden, self.teacher_weight, self.ids)[0]
        self.weight.main_grad = torch.zeros_like(self.weight, dtype=torch.float32)  # type: ignore[attr-defined]

    def _backward(self, loss: Tensor) -> None:
        torch.autograd.grad(loss, (self.hidden, self.weight))

    def ours(self) -> None:
        self._backward(topk_jsd(*self.tensors, self.weights, top_k=self.top_k))

    def ours_in_training(self) -> None:
        as_in_training = partial(distill, teacher_lse=self.teacher_lse, accumulate_main_grad=True)
        self._backward(as_in_training(*self.tensors, self.weights, top_k=self.top_k).loss)

    @torch.no_grad()
    def floor(self) -> None:
        """The four products on the trusted rows, by our own routines, with nothing between them."""
        hidden, teacher_hidden = self.hidden[self.rows], self.teacher_hidden[self.rows]
        hidden_grad, weight_grad = (torch.zeros_like(t, dtype=torch.float32) for t in (hidden, self.weight))
        shard = VocabShard(self.weight, None, None, Ops())
        dtype = products.operand_dtype(hidden.device, hidden.dtype)
        for chunk in shard.chunks(len(hidden)):
            logits = shard.logits(hidden[chunk])
            products.write_logits(logits, teacher_hidden[chunk], self.teacher_weight)
            gradient = logits.view(dtype)[:, : logits.shape[1]]  # any values will do
            products.add_hidden_gradient(hidden_grad[chunk], gradient, shard.weight, 1)
            products.add_weight_gradient(weight_grad, gradient, hidden[chunk], 1)

    def eager(self) -> None:
        self._backward(_formula(*self.tensors, self.weights, self.top_k))

    def eager_on_trusted(self) -> None:
        trusted = self.hidden[self.rows], self.weight, self.teacher_hidden[self.rows], self.teacher_weight
        self._backward(_formula(*trusted, self.weights[self.rows], self.top_k))

    def compiled(self) -> None:
        self._backward(_compiled("formula")(*self.tensors, self.weights, self.top_k))

    def liger(self) -> None:
        """Liger has no top K and no token weights: this is its JSD over the whole vocabulary, masked."""
        self._backward(_compiled("liger")(*self.tensors, self.ids.masked_fill(self.weights == 0, -100)))
