"""The gated delta rule over a packed row, where each response starts from its prompt's last state.

A head's state S follows S ← exp(g)·S, then S ← S + β·k(v − Sᵀk)ᵀ, and its output is Sᵀq/√(key size), with q
and k scaled to unit length. Throughout this module:

- q and k are [tokens, key heads, key size], and v is [tokens, value heads, value size].
- g, the log of the decay, and β, the write strength, are [tokens, value heads].
- A state is float32 [sequences, value heads, key size, value size].

A GPU uses the kernels of flash-linear-attention (fla), if they passed the start-up check.

A "packed row" is one long sequence: all its prompts, then all their responses. `Segments` gives their
lengths, and `Spans` the lengths of consecutive sequences. `chosen` records which kernels passed the check.
"""

import importlib
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.chunked_delta_rule import chunked_delta_rule, unit_length
from megatron_opdv.models.kernels.segments import Segments, Spans

_HOPPER = 9  # its major compute capability


def forked_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments) -> Tensor:
    """Run the rule over the prompts of a packed row, and then over each response from its prompt's state.

    Returns:
        The output, like `v`.
    """
    sizes = [segments.prompts.total, segments.responses.total]
    prompt_inputs = []
    response_inputs = []
    for tensor in (q, k, v, g, beta):
        prompt_part, response_part = tensor.split(sizes)
        prompt_inputs.append(prompt_part)
        response_inputs.append(response_part)

    prompt_out, prompt_states = delta_rule(segments.prompts, None, *prompt_inputs)
    forked_states = prompt_states.index_select(0, segments.parent_rows)
    response_out, _ = delta_rule(segments.responses, forked_states, *response_inputs)
    return torch.cat([prompt_out, response_out])


def delta_rule(
    spans: Spans, state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the rule over each of `spans` on its own, from its row of `state`, or from zeros if that is None.

    Returns:
        The output, like `v`, and each span's last state.
    """
    if q.is_cuda and q.dtype != torch.float32 and chosen.fla_chunks:
        return fla_delta_rule(spans, state, q, k, v, g, beta)
    return chunked_delta_rule(spans, state, q, k, v, g, beta)


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Advance each sequence of `state` by one token, in place. The other arguments have a row a sequence.

    Returns:
        The output, like `v`.
    """
    if state.is_cuda and chosen.fla_steps:
        return fla_step(state, q, k, v, g, beta)
    return plain_step(state, q, k, v, g, beta)


def plain_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Advance the gated delta rule's `state` by one token, in place, in PyTorch. Return the output.

    The state S becomes exp(g)·S, then S + β·k(v − Sᵀk)ᵀ, and the output is Sᵀq/√(key size). This passes
    over the state three times.
    """
    values_per_key = v.shape[1] // k.shape[1]
    q_and_k = unit_length(torch.stack([q, k], dim=2).float())
    q_and_k = q_and_k.repeat_interleave(values_per_key, dim=1)
    q, k = q_and_k.unbind(2)
    decay = g.exp()[..., None]
    read_by_query, read_by_key = (q_and_k @ state).unbind(2)  # one read of the state serves both

    correction = beta[..., None] * (v - decay * read_by_key)
    state.mul_(decay[..., None])
    state.addcmul_(k[..., None], correction[..., None, :])

    # What the query would read from the new state, without another pass over it.
    out = decay * read_by_query + (q * k).sum(-1, keepdim=True) * correction
    return (out * q.shape[-1] ** -0.5).to(v.dtype)


def fla_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Compute `delta_step` in one kernel of flash-linear-attention, which reads and writes the state once."""
    kernel = fla_step_kernel()
    out, _ = kernel(
        q=q.contiguous()[:, None],
        k=k.contiguous()[:, None],
        v=v.contiguous()[:, None],
        g=g.contiguous()[:, None],
        beta=beta.contiguous()[:, None],
        scale=q.shape[-1] ** -0.5,
        initial_state=state,
        inplace_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out[:, 0]


def fla_delta_rule(
    spans: Spans, state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` with flash-linear-attention's chunked kernel."""
    kernel = fla_kernel()
    assert kernel
    values_per_key = v.shape[1] // k.shape[1]
    q = q.repeat_interleave(values_per_key, dim=1)
    k = k.repeat_interleave(values_per_key, dim=1)
    out, final_state = kernel(
        q[None],
        k[None],
        v[None],
        g=g[None],
        beta=beta[None],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        # The kernel caches its chunk indices by tensor, and the host's copy spares it a read-back.
        cu_seqlens=spans.offsets,
        cu_seqlens_cpu=spans.host_offsets,
    )
    return out[0], final_state


@cache
def fla_kernel() -> Callable[..., Any] | None:
    """Return flash-linear-attention's chunked kernel, or None if it is not installed or OPDV_FLA is 0."""
    if os.environ.get("OPDV_FLA") == "0":
        return None
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return None
    return chunk_gated_delta_rule


def fla_step_kernel() -> Callable[..., Any]:
    """Return flash-linear-attention's kernel for one token.

    The public function around this one cannot write the new state over the old.
    """
    module = importlib.import_module("fla.ops.gated_delta_rule.fused_recurrent")
    return module.fused_recurrent_gated_delta_rule_fwd


def triton_fault(device: torch.device) -> str | None:
    """Return a message with the fix if Triton gives flash-linear-attention wrong gradients on `device`.

    That is so on Hopper, from Triton 3.4 until 3.7.1, unless tilelang is installed. flash-linear-attention
    raises an error for it too, but only in the first backward pass.
    """
    if device.type != "cuda" or not fla_kernel():
        return None
    major, _ = torch.cuda.get_device_capability(device)
    if major != _HOPPER or find_spec("tilelang"):
        return None

    import triton  # flash-linear-attention has imported it

    release = Version(Version(triton.__version__).base_version)
    if not Version("3.4") <= release < Version("3.7.1"):
        return None
    return (
        f"on this GPU, Triton {triton.__version__} gives flash-linear-attention wrong gradients. Install "
        "triton>=3.7.1, with a torch that takes it, or tilelang; or set OPDV_FLA=0 for the slow PyTorch form."
    )
