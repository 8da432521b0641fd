"""`python -m tests.gpu.worker FOLDER` runs the commands of its commands.json on the fake GPU.

A command is the trainer's flags, or the name of a function in scenarios.py and its arguments. Each one's
result is written to results.json, under the command's name.
"""
# ruff: noqa: E402

import gc
import importlib
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from megatron_opdv.quiet import quiet_megatron

quiet_megatron()

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import OpdvError
from megatron_opdv.loss import paths
from megatron_opdv.models.layers.four_bit import bitsandbytes_functions
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.training import loop
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.plan import plan_run
from tests.gpu import scenarios, stand_ins
from tests.gpu.fake_runtime import install_fake_gpu


def train(gpu, flags, stack):
    """Train with `flags`. Return what `gpu` counted in each step, and the planner's estimate of the peak."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = gpu.allocated
    trainer = Trainer(*plan_run(parse_settings(flags), stack), stack)
    loading = {"peak": gpu.peak - before, "kept": gpu.allocated - before}
    plan = trainer.plan
    counters = {
        "read_backs": gpu.read_backs,
        "uploads": gpu.uploads,
        "calls": gpu.calls,
        "uploaded_bytes": gpu.uploaded_bytes,
    }
    gpu.planned.clear()

    steps = []
    for step in range(1, plan.settings.train_iters + 1):
        for counter in counters.values():
            counter.clear()
        torch.cuda.reset_peak_memory_stats()
        trainer.step(step)
        counts = {name: dict(counter) for name, counter in counters.items()}
        counts["peak"] = gpu.peak
        counts["plans"] = len(gpu.planned)
        counts["recomputed"] = trainer.student.model.config.recompute_num_layers
        steps.append(counts)
        if plan.settings.save_interval == 1:
            trainer.save(step)
    estimate = footprint.peak(footprint.estimate(plan.workload, 0))
    return {"loading": loading, "steps": steps, "estimate": estimate}


def run_command(gpu, name, command):
    """Run one command, and return its result. A training run that is refused returns its error."""
    if not command[0].startswith("--"):
        scenario = getattr(scenarios, command[0])
        return scenario(gpu, *command[1:])

    # The start-up check takes longer than a step, and these models all have one head size.
    loop.check_kernels = check_kernels if name.endswith("values") else lambda *_: None
    try:
        with ExitStack() as stack:
            return train(gpu, command, stack)
    except OpdvError as error:
        return {"error": str(error)}


def unmasked_attention(q, k, v, *, attn_mask, is_causal, scale, **_):
    """PyTorch's attention for transformers' encoders. The real one asks the driver which kernel to take."""
    assert attn_mask is None and not is_causal
    q = q * (scale * q.shape[-1] ** 0.5)
    out, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
    return out


def main(folder):
    """Install the fake GPU, and run the commands of `folder` in order."""
    paths.find_library = lambda: folder / "kernels.so"
    commands = json.loads((folder / "commands.json").read_text())
    if any("--load-in-4bit" in command for command in commands.values()):
        bitsandbytes_functions()  # while it sees no GPU, so that it loads its kernels for the CPU
    importlib.import_module("transformers.generation.utils")  # whose annotations name the real CUDAGraph
    gpu = install_fake_gpu()
    stand_ins.install(gpu)
    torch.nn.functional.scaled_dot_product_attention = unmasked_attention
    results = {name: run_command(gpu, name, command) for name, command in commands.items()}
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
