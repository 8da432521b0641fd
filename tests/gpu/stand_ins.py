"""Stand-ins on the fake GPU for the compiler, flash-linear-attention and FlashAttention 4."""

from types import SimpleNamespace

import torch
from fla.ops.utils import prepare_chunk_indices  # (it must not see a GPU as it loads)

from megatron_opdv.models.kernels import compiled, cudnn_attention, delta_rule
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.segments import Spans
from tests.gpu import cuda_only


def install(gpu):
    def compile_for_any_length(function):
        gpu.calls["compilation"] += 1
        return lambda *rows, **constants: gpu.launch("compiled", function, rows, constants)

    def fla_chunks(q, k, v, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu=None, **options):
        prepare_chunk_indices(cu_seqlens=cu_seqlens, chunk_size=64, cu_seqlens_cpu=cu_seqlens_cpu)
        out, state = DeltaRule.apply(gpu, cu_seqlens, initial_state, q[0], k[0], v[0], g[0], beta[0])
        return out[None], state

    def fla_step(*, q, k, v, g, beta, initial_state, **options):
        inputs = initial_state, *(tensor[:, 0] for tensor in (q, k, v, g, beta))
        return gpu.launch("fla step", delta_rule.plain_step, inputs, {})[:, None], initial_state

    compiled.compile_for_any_length = compile_for_any_length
    delta_rule.fla_kernel = lambda: fla_chunks
    delta_rule.fla_step_kernel = lambda: fla_step
    chosen.fla_chunks = chosen.fla_steps = chosen.flash_decoding = True  # for runs that skip the check
    # So that the small models' longer prompts and images go to cuDNN.
    cudnn_attention.MIN_WORK = 2**16
    cudnn_attention.MIN_SIZE_STEP = 16


class DeltaRule(torch.autograd.Function):
    """Our formula on the host, keeping what flash-linear-attention keeps. test_fla.py runs its kernels."""

    @staticmethod
    def forward(ctx, gpu, offsets, *inputs):
        q, k, v = inputs[1:4]
        ctx.gpu = gpu
        ctx.save_for_backward(q.clone(), k.clone(), v.contiguous(), v.new_empty(*v.shape[:2], 64))
        ctx.inputs = [each if each is None else gpu.on_host(each).clone().requires_grad_() for each in inputs]
        with torch.enable_grad():
            ctx.outputs = delta_rule.chunked_delta_rule(
                Spans(gpu.on_host(offsets).diff().tolist(), "cpu"), *ctx.inputs
            )
        return tuple(gpu.on_device(each.detach().clone()) for each in ctx.outputs)

    @staticmethod
    def backward(ctx, *grads):
        torch.autograd.backward(ctx.outputs, [*map(ctx.gpu.on_host, grads)])
        return None, None, *(each if each is None else ctx.gpu.on_device(each.grad) for each in ctx.inputs)


def flash4_interface(gpu, scale=1.0):
    """The two functions of flash_attn.cute.interface. Any `scale` but 1 makes them wrong."""

    def forward(q, k, v, *, causal, return_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        spans = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return gpu.launch("flash4", cuda_only.attend, (q * scale, k, v, spans, causal), {})

    def backward(q, k, v, out, dout, lse, *, causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        spans = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return gpu.launch("flash4", cuda_only.attend_backward, (dout, q, k, v, out, lse, spans, causal), {})

    return SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)
