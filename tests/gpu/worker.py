"""`python -m tests.gpu.worker FOLDER` runs the commands of its commands.json on the fake GPU."""
# ruff: noqa: E402

import gc
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from megatron_opdv.quiet import quiet_megatron

quiet_megatron()

from fla.ops.utils import prepare_chunk_indices  # (it must not see a GPU as it loads)

from megatron_opdv.errors import UserError
from megatron_opdv.loss import paths
from megatron_opdv.models.kernels import cudnn_attention, delta_rule
from megatron_opdv.models.kernels.segments import Spans
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.training import loop
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.training.planning.plan import plan_run
from tests.gpu.fake_cuda import pretend


class DeltaRule(torch.autograd.Function):
    """Our formula on the host, keeping what flash-linear-attention keeps. test_fla.py runs its kernels."""

    @staticmethod
    def forward(ctx, offsets, *inputs):
        q, k, v = inputs[1:4]
        ctx.save_for_backward(q.clone(), k.clone(), v.contiguous(), v.new_empty(*v.shape[:2], 64))
        ctx.inputs = [each if each is None else gpu.on_host(each).clone().requires_grad_() for each in inputs]
        with torch.enable_grad():
            ctx.outputs = delta_rule._chunked(Spans(gpu.on_host(offsets).diff().tolist(), "cpu"), *ctx.inputs)
        return tuple(gpu.on_device(each.detach().clone()) for each in ctx.outputs)

    @staticmethod
    def backward(ctx, *grads):
        torch.autograd.backward(ctx.outputs, [*map(gpu.on_host, grads)])
        return None, *(each if each is None else gpu.on_device(each.grad) for each in ctx.inputs)


def fla_stand_in(q, k, v, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu=None, **options):
    prepare_chunk_indices(cu_seqlens=cu_seqlens, chunk_size=64, cu_seqlens_cpu=cu_seqlens_cpu)
    out, state = DeltaRule.apply(cu_seqlens, initial_state, q[0], k[0], v[0], g[0], beta[0])
    return out[None], state


def run(command, stack):
    gc.collect()
    trainer = Trainer(*plan_run(parse_settings(command), stack), stack)
    plan, steps = trainer.plan, []
    gpu.convolved.clear()
    gpu.planned.clear()
    for step in range(1, plan.settings.train_iters + 1):
        for counter in gpu.read_backs, gpu.uploads, gpu.calls:
            counter.clear()
        torch.cuda.reset_peak_memory_stats()
        trainer.step(step)
        counts = {name: dict(getattr(gpu, name)) for name in ("read_backs", "uploads", "calls")}
        steps.append(
            counts | {"peak": gpu.peak, "recomputed": trainer.student.model.config.recompute_num_layers}
        )
        if plan.settings.save_interval == 1:
            trainer.save(step)
    plans = {"convolved": len(gpu.convolved), "planned": list(gpu.planned)}
    return {"steps": steps, "estimate": footprint.peak(footprint.estimate(plan, 0)), **plans}


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    paths.find_library = lambda: folder / "kernels.so"
    delta_rule.fla_kernel = lambda: fla_stand_in
    cudnn_attention.SHORTEST = 48  # so that the small models' longer prompts and images take it
    gpu = pretend()
    for name, command in json.loads((folder / "commands.json").read_text()).items():
        # The start-up check takes longer than a step, and these models all have one head size.
        loop.check_kernels = check_kernels if name.endswith("values") else lambda *_: None
        try:
            with ExitStack() as stack:
                results[name] = run(command, stack)
        except UserError as error:
            results[name] = {"error": str(error)}
    (folder / "results.json").write_text(json.dumps(results))
