"""The gated delta rule over a packed row, where each response starts from its prompt's last state.

A head's state S follows S ← exp(g)·S, then S ← S + β·k(v − Sᵀk)ᵀ, and its output is Sᵀq/√size, with q and k
of unit length. Tensors are [tokens, heads, size], but g and β are [tokens, heads].
"""

import importlib
import os
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence

from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.segments import Segments, Spans

CHUNK = 48  # the fastest of 16, 32, 48 and 64 on a CPU, at head sizes of 64 and 128


def forked_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, segments: Segments) -> Tensor:
    halves = [segments.prompts.total, segments.responses.total]
    prompts, responses = zip(*(tensor.split(halves) for tensor in (q, k, v, g, beta)), strict=True)
    prompt_out, states = delta_rule(segments.prompts, None, *prompts)
    response_out, _ = delta_rule(segments.responses, states.index_select(0, segments.parent_rows), *responses)
    return torch.cat([prompt_out, response_out])


def delta_rule(spans: Spans, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and each span's last state."""
    fused = inputs[0].is_cuda and inputs[0].dtype != torch.float32 and chosen.fla_chunks
    return (_fused if fused else _chunked)(spans, state, *inputs)


def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """One token for each row of `state`, [rows, heads, key size, value size], which changes in place."""
    step = fused_step if state.is_cuda and chosen.fla_steps else plain_step
    return step(state, q, k, v, g, beta)


def fused_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """`delta_step` in one kernel of flash-linear-attention, which reads and writes the state once."""
    q, k, v, g, beta = (tensor.contiguous()[:, None] for tensor in (q, k, v, g, beta))
    # The public function around this one cannot write the new state over the old.
    out, _ = fla_step_kernel()(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        scale=q.shape[-1] ** -0.5,
        initial_state=state,
        inplace_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out[:, 0]


def plain_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """`delta_step` in PyTorch, which passes over the state three times."""
    pair = _unit(torch.stack([q, k], dim=2).float()).repeat_interleave(v.shape[1] // k.shape[1], dim=1)
    q, k = pair.unbind(2)
    decay = g.exp()[..., None]
    by_query, by_key = (pair @ state).unbind(2)  # one read of the state serves both
    change = beta[..., None] * (v - decay * by_key)
    state.mul_(decay[..., None]).addcmul_(k[..., None], change[..., None, :])
    return ((decay * by_query + (q * k).sum(-1, keepdim=True) * change) * q.shape[-1] ** -0.5).to(v.dtype)


def _unit(tensor: Tensor) -> Tensor:
    return tensor * (tensor.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


@cache
def fla_kernel() -> Callable[..., Any] | None:
    if os.environ.get("OPDV_FLA") == "0":
        return None
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return None
    return chunk_gated_delta_rule


def fla_step_kernel() -> Callable[..., Any]:
    module = importlib.import_module("fla.ops.gated_delta_rule.fused_recurrent")
    return module.fused_recurrent_gated_delta_rule_fwd


def triton_fault(device: torch.device) -> str | None:
    """flash-linear-attention itself would raise this, but only in the first backward pass."""
    if (
        device.type != "cuda"
        or not fla_kernel()
        or torch.cuda.get_device_capability(device)[0] != 9
        or find_spec("tilelang")
    ):
        return None
    import triton  # flash-linear-attention has imported it

    if not Version("3.4") <= Version(Version(triton.__version__).base_version) < Version("3.7.1"):
        return None
    return (
        f"on this GPU, Triton {triton.__version__} gives flash-linear-attention wrong gradients. Install "
        "triton>=3.7.1, with a torch that takes it, or tilelang; or set OPDV_FLA=0 for the slow PyTorch form."
    )


def _fused(
    spans: Spans, state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    kernel = fla_kernel()
    assert kernel
    q, k = (tensor.repeat_interleave(v.shape[1] // k.shape[1], dim=1) for tensor in (q, k))
    out, final = kernel(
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
    return out[0], final


@lru_cache(maxsize=64)
def _chunk_order(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, list[int], Tensor, Tensor]:
    """Order chunks by their place in their span, longest span first, so that each scan step is one slice."""
    counts = [-(-length // CHUNK) for length in lengths]
    packed = pack_sequence(list(torch.arange(sum(counts)).split(counts)), enforce_sorted=False)
    slots = (packed.data.argsort()[:, None] * CHUNK + torch.arange(CHUNK)).split(counts)
    places = torch.cat([span.flatten()[:length] for span, length in zip(slots, lengths, strict=True)])
    assert packed.sorted_indices is not None and packed.unsorted_indices is not None
    orders = packed.sorted_indices.to(device), packed.unsorted_indices.to(device)
    return places.to(device), packed.batch_sizes.tolist(), *orders


def _chunked(
    spans: Spans, state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    places, live, longest_first, back = _chunk_order(tuple(spans.lengths), q.device)
    dtype, (_, heads, size) = v.dtype, k.shape

    def chunks(tensor: Tensor) -> Tensor:
        """[chunks, key heads, value heads of each, CHUNK, size]. Zero padding leaves the state as it is."""
        padded = tensor.new_zeros(sum(live) * CHUNK, *tensor.shape[1:]).index_copy_(0, places, tensor)
        return padded.view(sum(live), CHUNK, heads, tensor.shape[1] // heads, -1).movedim(1, 3).contiguous()

    q, k, v, g, beta = (chunks(tensor.float()) for tensor in (q, k, v, g, beta))
    q, k, g = _unit(q) * size**-0.5, _unit(k), g.cumsum(-2)
    identity = torch.eye(CHUNK, device=q.device)
    # Decays below exp(-60) are lost in float32 sums, and would make slow denormal numbers.
    decay = (g - g.mT).clamp(-60, 0).exp() * identity.cumsum(0)
    system = k @ k.mT * beta * decay
    write = torch.linalg.solve_triangular(system, identity * beta, upper=False, unitriangular=True)
    read = q @ k.mT * decay
    since_start, until_end = g.clamp(min=-60).exp(), (g[..., -1:, :] - g).clamp(min=-60).exp()

    shape = (len(spans.lengths), heads, v.shape[2], size, v.shape[-1])
    state = v.new_zeros(shape) if state is None else state[longest_first].view(shape)
    outs, finals = [], []
    steps = (tensor.split(live) for tensor in (q, k, v, write, read, since_start, until_end))
    for q, k, v, write, read, since_start, until_end in zip(*steps, strict=True):
        if len(q) < len(state):
            state, ended = state.split([len(q), len(state) - len(q)])
            finals.append(ended)
        change = write @ (v - since_start * (k @ state))
        outs.append(since_start * (q @ state) + read @ change)
        state = since_start[..., -1:, :] * state + k.mT @ (until_end * change)
    out = torch.cat(outs).movedim(3, 1).reshape(sum(live) * CHUNK, -1, shape[-1]).index_select(0, places)
    return out.to(dtype), torch.cat([state, *reversed(finals)]).flatten(1, 2)[back]
