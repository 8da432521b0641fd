"""`python -m megatron_opdv.doctor GROUP`: one group of checks, as `opdv doctor` starts it."""

import importlib
import logging
import sys

from megatron_opdv.distributed.failures import follow_launcher
from megatron_opdv.doctor.findings import send
from megatron_opdv.quiet import quiet_megatron

if __name__ == "__main__":
    follow_launcher()
    quiet_megatron()
    logging.disable(logging.WARNING)
    module, _, function = sys.argv[1].partition(".")
    if module == "steps":
        # Hide flash-linear-attention from transformers, our reference, which must not share our kernel.
        # Some of its releases would even call that kernel on the CPU.
        sys.modules["fla"] = None  # type: ignore[assignment]
        importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
        del sys.modules["fla"]
    send(getattr(importlib.import_module(f"megatron_opdv.doctor.{module}"), function)())
