"""`python -m megatron_opdv.doctor GROUP`: one group of checks, as `opdv doctor` starts it."""

import importlib
import logging
import sys

import torch.distributed as dist

from megatron_opdv.distributed.failures import follow_launcher
from megatron_opdv.doctor.findings import send
from megatron_opdv.quiet import quiet_megatron


def hide_fla_from_transformers() -> None:
    """Our reference must not share our kernel. Some of its releases would even call that on the CPU."""
    sys.modules["fla"] = None  # type: ignore[assignment]
    for family in ("qwen3_5", "qwen3_5_moe"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    del sys.modules["fla"]


if __name__ == "__main__":
    follow_launcher()
    quiet_megatron()
    logging.disable(logging.WARNING)
    module, _, function = sys.argv[1].partition(".")
    if module == "steps":
        hide_fla_from_transformers()
    send(getattr(importlib.import_module(f"megatron_opdv.doctor.{module}"), function)())
    if dist.is_initialized():
        dist.destroy_process_group()
