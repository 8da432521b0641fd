"""Silences Megatron's notes on a missing GPU, Transformer Engine or Apex. The run's log says what it uses."""

import logging
import os
import warnings


def quiet_megatron() -> None:
    warnings.filterwarnings("ignore", module=r"megatron\..*")
    warnings.filterwarnings("ignore", message="Triton is not supported on current platform")
    warnings.filterwarnings(
        "ignore", message=r".*(_reduce_scatter_base|_all_gather_base|_tensor` is deprecated).*"
    )
    # Megatron's overlap of collectives relies on this.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )
    logging.basicConfig(format="%(name)s: %(message)s")  # or Megatron would show every library's notes
