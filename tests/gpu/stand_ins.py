"""Stand-ins on the fake GPU for the compiler, flash-linear-attention and FlashAttention 4."""

from types import SimpleNamespace

import torch
from fla.ops.utils import prepare_chunk_indices  # (it must not see a GPU as it loads)

from megatron_opdv.models.kernels import compiled, cudnn_attention, delta_rule
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.models.kernels.segments import Spans
from tests.gpu import cuda_only


def install(gpu):
    """Replace the compiler and flash-linear-attention with stand-ins that are one launch each on `gpu`."""

    def compile_for_any_length(function):
        gpu.calls["compilation"] += 1
        return lambda *rows, **constants: gpu.launch("compiled", function, rows, constants)

    def fla_chunks(q, k, v, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu=None, **options):
        prepare_chunk_indices(cu_seqlens=cu_seqlens, chunk_size=64, cu_seqlens_cpu=cu_seqlens_cpu)
        out, state = DeltaRule.apply(gpu, cu_seqlens, initial_state, q[0], k[0], v[0], g[0], beta[0])
        return out[None], state

    def fla_step(*, q, k, v, g, beta, initial_state, **options):
        token = [tensor[:, 0] for tensor in (q, k, v, g, beta)]
        out = gpu.launch("fla step", delta_rule.plain_step, (initial_state, *token), {})
        return out[:, None], initial_state

    compiled.compile_for_any_length = compile_for_any_length
    delta_rule.fla_kernel = lambda: fla_chunks
    delta_rule.fla_step_kernel = lambda: fla_step
    # For runs that skip the start-up check.
    chosen.fla_chunks = True
    chosen.fla_steps = True
    chosen.flash_decoding = True
    # So that the small models' longer prompts and images go to cuDNN.
    cudnn_attention.MIN_WORK = 2**16
    cudnn_attention.MIN_SIZE_STEP = 16


class DeltaRule(torch.autograd.Function):
    """Our PyTorch form, run on the host. tests/models/kernels/test_fla.py runs the real kernels."""

    @staticmethod
    def forward(ctx, gpu, offsets, state, q, k, v, g, beta):
        """Return the output and the last states, on the device."""
        ctx.gpu = gpu
        # As much of the device's memory as flash-linear-attention keeps.
        ctx.save_for_backward(q.clone(), k.clone(), v.contiguous(), v.new_empty(*v.shape[:2], 64))
        ctx.inputs = []
        for tensor in state, q, k, v, g, beta:
            ctx.inputs.append(None if tensor is None else gpu.on_host(tensor).clone().requires_grad_())
        spans = Spans(gpu.on_host(offsets).diff().tolist(), "cpu")
        with torch.enable_grad():
            ctx.outputs = delta_rule.chunked_delta_rule(spans, *ctx.inputs)
        return tuple(gpu.on_device(output.detach().clone()) for output in ctx.outputs)

    @staticmethod
    def backward(ctx, *output_grads):
        """Run autograd on the host, and return the inputs' gradients on the device."""
        gpu = ctx.gpu
        torch.autograd.backward(ctx.outputs, [gpu.on_host(grad) for grad in output_grads])
        grads = [None if tensor is None else gpu.on_device(tensor.grad) for tensor in ctx.inputs]
        return None, None, *grads


def flash4_interface(gpu, scale=1.0):
    """Return a stand-in for the module flash_attn.cute.interface. Any `scale` but 1 makes it wrong."""

    def forward(q, k, v, *, causal, return_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        spans = cuda_only.VarlenSpans(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return gpu.launch("flash4", cuda_only.attend, (q * scale, k, v, spans, causal), {})

    def backward(q, k, v, out, dout, lse, *, causal, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        spans = cuda_only.VarlenSpans(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return gpu.launch("flash4", cuda_only.attend_backward, (dout, q, k, v, out, lse, spans, causal), {})

    return SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)
