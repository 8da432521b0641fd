"""What must happen before Megatron is imported: silence its notes, and keep a broken extension from it."""

import importlib
import logging
import os
import sys
import warnings
from importlib.util import find_spec

from megatron_opdv.errors import first_line

log = logging.getLogger(__name__)


def quiet_megatron() -> None:
    """Prepare the process for importing Megatron. Call this before that import.

    It silences Megatron's notes on a missing GPU, Transformer Engine or Apex, as the run's own log says what
    is used. It also sets CUDA_DEVICE_MAX_CONNECTIONS to 1 unless it is set, and makes a Transformer Engine
    that cannot load look absent.
    """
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
    # Configure the root logger first, at its default level. Else Megatron would make every library's notes
    # show.
    logging.basicConfig(format="%(name)s: %(message)s")
    _hide_broken_transformer_engine()


def _hide_broken_transformer_engine() -> None:
    """Make an installed Transformer Engine that cannot load look absent.

    Megatron imports it wherever it is installed, and survives only an ImportError.
    """
    if find_spec("transformer_engine") is None:
        return
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # loading a library of another CUDA release may raise anything
        for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
            del sys.modules[name]
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
        log.warning(
            "Transformer Engine is installed but cannot load (%s), so Megatron's local layers are used. "
            "`bash tools/setup_gpu.sh te` replaces it.",
            first_line(error),
        )
