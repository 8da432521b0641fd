"""`python -m megatron_opdv.doctor MODULE.FUNCTION`: one group of checks, as `opdv doctor` starts it."""

import importlib
import logging
import sys

import torch.distributed as dist

from megatron_opdv.distributed.failures import follow_launcher
from megatron_opdv.doctor.isolation import send_findings
from megatron_opdv.quiet import quiet_megatron


def hide_fla_from_transformers() -> None:
    """Import transformers' Qwen3.5 models while flash-linear-attention cannot be imported.

    They are our reference, so they must not share our kernel. Some releases would even call it on the CPU.
    """
    sys.modules["fla"] = None  # type: ignore[assignment]
    for family in ("qwen3_5", "qwen3_5_moe"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    del sys.modules["fla"]


def main(group: str) -> None:
    """Run the checks of `group`, such as "steps.in_bf16", and send their findings to the parent process."""
    follow_launcher()
    quiet_megatron()
    logging.disable(logging.WARNING)
    module_name, _, function_name = group.partition(".")
    if module_name == "steps":
        hide_fla_from_transformers()
    module = importlib.import_module(f"megatron_opdv.doctor.{module_name}")
    run_group = getattr(module, function_name)
    send_findings(run_group())
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
