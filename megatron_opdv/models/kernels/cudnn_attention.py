"""cuDNN's attention over long spans, which uses Hopper's own instructions where FlashAttention 2 does not.

cuDNN compiles a plan for each shape and keeps it for ever. So every size is padded to a power of two, and a
run needs few plans; the offsets still say where each span ends, so padding costs a copy and no arithmetic.
"""

import torch
from torch import Tensor

from megatron_opdv.models.kernels.segments import Spans, power_of_two

aten = torch.ops.aten

SHORTEST = 1024  # with fewer keys than this, the padding copies cost as much as the kernel saves
checked_sizes: set[int] = set()  # head sizes at which cuDNN passed the start-up check


def is_offered(device: torch.device) -> bool:
    """The GPUs and releases on which PyTorch's own variable-length attention uses it."""
    version = torch.backends.cudnn.version() or 0
    return torch.cuda.get_device_capability(device)[0] in (9, 10) and version >= 91800


def suits(q: Tensor, keys: Spans) -> bool:
    # Its workspace grows with spans times the longest, so it is no good for one long span among many short.
    even = len(keys.lengths) * keys.longest <= 2 * keys.total
    usable = q.is_cuda and q.dtype != torch.float32 and q.shape[2] in checked_sizes
    return usable and even and keys.longest >= SHORTEST


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, causal: bool
) -> tuple[Tensor, Tensor]:
    tensors = (_padded(each, q.shape[1]) for each in (q, k, v))
    out, lse, *_ = aten._cudnn_attention_forward(*tensors, None, *_spans(queries, keys), True, 0.0, causal)
    return out[: len(q)].clone(), lse.T[: len(q)]  # a view would keep the padding until the backward pass


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    queries: Spans,
    keys: Spans,
    causal: bool,
) -> tuple[Tensor, ...]:
    tensors = [_padded(each, q.shape[1]) for each in (grad, q, k, v, out)]
    lse = _padded(lse[..., None], q.shape[1])[..., 0].T.contiguous()
    seed = torch.zeros(2, dtype=torch.uint64, device=q.device)
    dq, *others = aten._cudnn_attention_backward(
        *tensors, lse, seed, seed, None, *_spans(queries, keys), 0.0, causal
    )
    summed = (each[: len(k)].unflatten(1, (k.shape[1], -1)).sum(2) for each in others)
    return dq[: len(q)], *summed


def _spans(queries: Spans, keys: Spans) -> tuple[Tensor, Tensor, int, int]:
    longest = (max(256, power_of_two(spans.longest)) for spans in (queries, keys))
    return queries.padded_offsets, keys.padded_offsets, next(longest), next(longest)


def _padded(tensor: Tensor, heads: int) -> Tensor:
    """With zeros after its last token, and a key head for each query head."""
    tokens, own, size = tensor.shape
    padded = tensor.new_empty(max(256, power_of_two(tokens)), own, heads // own, size)
    padded[:tokens] = tensor[:, :, None]
    padded[tokens:].zero_()
    return padded.flatten(1, 2)
