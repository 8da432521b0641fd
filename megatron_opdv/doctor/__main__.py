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
        # The oracle must share no kernel with us, and some releases would call this one on the CPU too.
        sys.modules["fla"] = None  # type: ignore[assignment]
        importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
        del sys.modules["fla"]
    send(getattr(importlib.import_module(f"megatron_opdv.doctor.{module}"), function)())
