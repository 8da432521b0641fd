"""On-policy self-distillation (OPD-V) of vision-language models on Megatron-Core."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_opdv.api.exporting import export
    from megatron_opdv.api.predicting import predict
    from megatron_opdv.api.training import train
    from megatron_opdv.api.tuning import tune
    from megatron_opdv.errors import OpdvError, RunError, UserError

__version__ = "0.1.0"
__all__ = ["OpdvError", "RunError", "UserError", "export", "predict", "train", "tune"]

_MODULE_OF = {
    "OpdvError": "errors",
    "RunError": "errors",
    "UserError": "errors",
    "export": "api.exporting",
    "predict": "api.predicting",
    "train": "api.training",
    "tune": "api.tuning",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that importing the package needs no other library."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
