"""`python -m tests.gpu.worker FOLDER` runs the commands of its commands.json on the fake GPU.

A command is the trainer's flags, or the name of a function in scenarios.py and its arguments.
"""
# ruff: noqa: E402

import gc
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from megatron_opdv.quiet import quiet_megatron

quiet_megatron()

from megatron_opdv.errors import OpdvError
from megatron_opdv.loss import paths
from megatron_opdv.models.self_check import check_kernels
from megatron_opdv.training import loop
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.training.planning.plan import plan_run
from tests.gpu import scenarios, stand_ins
from tests.gpu.fake_cuda import pretend


def run(command, stack):
    gc.collect()
    trainer = Trainer(*plan_run(parse_settings(command), stack), stack)
    plan, steps = trainer.plan, []
    gpu.planned.clear()
    for step in range(1, plan.settings.train_iters + 1):
        for counter in gpu.read_backs, gpu.uploads, gpu.calls, gpu.uploaded_bytes:
            counter.clear()
        torch.cuda.reset_peak_memory_stats()
        trainer.step(step)
        counts = {
            name: dict(getattr(gpu, name)) for name in ("read_backs", "uploads", "calls", "uploaded_bytes")
        }
        counts["peak"] = gpu.peak
        counts["plans"] = len(gpu.planned)
        counts["recomputed"] = trainer.student.model.config.recompute_num_layers
        steps.append(counts)
        if plan.settings.save_interval == 1:
            trainer.save(step)
    return {"steps": steps, "estimate": footprint.peak(footprint.estimate(plan.workload, 0))}


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    paths.find_library = lambda: folder / "kernels.so"
    gpu = pretend()
    stand_ins.install(gpu)
    for name, command in json.loads((folder / "commands.json").read_text()).items():
        if not command[0].startswith("--"):
            results[name] = getattr(scenarios, command[0])(gpu, *command[1:])
            continue
        # The start-up check takes longer than a step, and these models all have one head size.
        loop.check_kernels = check_kernels if name.endswith("values") else lambda *_: None
        try:
            with ExitStack() as stack:
                results[name] = run(command, stack)
        except OpdvError as error:
            results[name] = {"error": str(error)}
    (folder / "results.json").write_text(json.dumps(results))
