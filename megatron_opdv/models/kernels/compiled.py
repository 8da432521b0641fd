"""Compiles small functions of tensors on a GPU, and checks each compiled form before it is used.

A function's positional arguments are tensors with one row per token, and any number of rows runs on the same
compiled form. Its keyword arguments are weights and constants. It returns a tuple, and changes no argument.
"""

import logging
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.distributed.background import showing_progress
from megatron_opdv.errors import UserError, first_line
from megatron_opdv.models.kernels.accuracy import largest_error, tolerance

log = logging.getLogger(__name__)

type TensorFunction = Callable[..., tuple[Tensor, ...]]

CHECKED_TOKENS = 96  # the rows of random input on which a compiled form is compared with the plain one
_serial_numbers = count()


@dataclass
class CompilerState:
    """What this process may compile, and what went wrong with it."""

    switched_off: frozenset[str] = frozenset()  # NAME, for each --no-NAME-fusion flag
    failed: bool = False  # True once the compiler has raised an error
    faults: list[str] = field(default_factory=list)  # the warnings given so far, for `opdv doctor`


state = CompilerState()


def compiles_on(device: torch.device) -> bool:
    """Return whether to compile for `device`: on a GPU, unless OPDV_COMPILE is 0 (never) or 1 (always).

    After the compiler has failed once, nothing is compiled.
    """
    setting = os.environ.get("OPDV_COMPILE", "")
    if setting not in ("", "0", "1"):
        raise UserError(f"OPDV_COMPILE must be 0 or 1, not {setting!r}.")
    if state.failed:
        return False
    if setting:
        return setting == "1"
    return device.type == "cuda"


class Compiled:
    """A function that runs compiled where that is possible and right, and in its plain form elsewhere.

    Args:
        name: What the log calls it.
        plain: The function, which is also the reference for its compiled forms.
        traced: What to compile, if the compiler cannot follow `plain`.
        switch: NAME of the --no-NAME-fusion flag that keeps it plain.
    """

    def __init__(
        self, name: str, plain: TensorFunction, traced: TensorFunction | None = None, switch: str = ""
    ) -> None:
        self.name = name
        self.plain = plain
        self._traced = traced or plain
        self._switch = switch
        self._forms: dict[Hashable, TensorFunction] = {}  # what runs, by the arguments' signature

    def __call__(self, *rows: Tensor, **constants: Any) -> tuple[Tensor, ...]:
        """Apply the function to `rows`, tensors of [tokens, ...], compiled if possible. No autograd.

        It is compiled and checked once for each combination of shapes, dtypes and constants.

        If the compiler raises anything but an out-of-memory error, a warning is logged, and this and all
        other functions run in their plain (eager) form from then on.
        """
        if self._switch in state.switched_off or not compiles_on(rows[0].device):
            with torch.no_grad():
                return self.plain(*rows, **constants)

        # Without this the compiler would tell parameters, views and frozen tensors apart.
        rows = tuple(tensor.detach() for tensor in rows)
        constants = {name: _detached(value) for name, value in constants.items()}
        signature = _signature(rows, constants)
        try:
            with torch.no_grad():
                if signature not in self._forms:
                    self._forms[signature] = self._checked_form(rows, constants)
                return self._forms[signature](*rows, **constants)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler may raise anything
            state.failed = True
            _report(
                f"{self.name} could not be compiled ({first_line(error)}), so every layer runs uncompiled, "
                "which is slower. The compiler needs gcc and Python's headers."
            )
        return self(*rows, **constants)  # in its plain form, now that `state.failed` is set

    def _checked_form(self, rows: tuple[Tensor, ...], constants: dict[str, Any]) -> TensorFunction:
        """Compile the function for arguments like these, and compare it with the eager one on random input.

        Return the compiled function if the two agree, and else the eager one.
        """
        log.info("Compiling %s for tensors like %s.", self.name, list(rows[0].shape))
        with showing_progress(f"Compiling {self.name}"):
            compiled = compile_for_any_length(self._traced)
            compiled(*rows, **constants)  # first on the real tensors, whose size the kernels are tuned for
            samples = _random_rows(rows)
            error = largest_error(compiled(*samples, **constants), self.plain(*samples, **constants))
        if error < max(tolerance(tensor.dtype) for tensor in rows):
            return compiled
        _report(f"the compiled {self.name} is wrong by {error:.2g}, so its plain form runs, which is slower.")
        return self.plain


def compile_for_any_length(function: TensorFunction) -> TensorFunction:
    """Return `torch.compile` of `function`, with the first dimension of each positional argument dynamic."""

    def entry(*rows: Tensor, **constants: Any) -> tuple[Tensor, ...]:
        return function(*rows, **constants)

    # The compiler keeps its cache, and its limit of recompilations, by code object. So each gets its own.
    entry.__code__ = entry.__code__.replace(co_name=f"fused_{next(_serial_numbers)}")
    compiled = torch.compile(entry, fullgraph=True)

    def call(*rows: Tensor, **constants: Any) -> tuple[Tensor, ...]:
        for tensor in rows:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*rows, **constants)

    return call


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _signature(rows: tuple[Tensor, ...], constants: dict[str, Any]) -> Hashable:
    """Return the cache key of a compiled function: its arguments' device, shapes, dtypes and constants.

    The number of tokens is left out, as that dimension is dynamic.
    """
    row_layouts = [(tensor.shape[1:], tensor.stride(0), tensor.dtype) for tensor in rows]
    settings = []
    for value in constants.values():
        if isinstance(value, Tensor):
            settings.append((value.shape, value.dtype))
        else:
            settings.append(value)
    length_class = min(len(rows[0]), 2)  # the compiler treats 0 and 1 rows as cases of their own
    return rows[0].device, length_class, tuple(row_layouts), tuple(settings)


def _random_rows(rows: tuple[Tensor, ...]) -> list[Tensor]:
    """Return random tensors like `rows`, with the same strides and at most CHECKED_TOKENS rows.

    They are for checking a compiled function. Real values could hide a fault, as many are zero.
    """
    generator = torch.Generator().manual_seed(0)
    samples = []
    for tensor in rows:
        sample = tensor[:CHECKED_TOKENS]
        if tensor.stride(0):  # else it is one row many times, and cannot be written
            values = torch.randn(sample.shape, generator=generator, device="cpu")
            sample = sample.new_empty_strided(sample.shape, sample.stride()).copy_(values)
        samples.append(sample.detach())
    return samples


def _report(fault: str) -> None:
    """Log a warning, and keep it in `state.faults`."""
    state.faults.append(fault)
    log.warning("%s", fault)
