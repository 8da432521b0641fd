"""Ends all ranks when one fails, with its error shown once, and when their launcher is killed."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any, NoReturn

from megatron_opdv.errors import RunError, UserError

_OUT_OF_MEMORY = (
    "out of memory. These help: a lower --max-tokens-per-pack or --max-pixels, --recompute-granularity full, "
    "--bf16, --use-distributed-optimizer, --vision-encoder shared, and a higher --tensor-model-parallel-size "
    "with --sequence-parallel. --dry-run estimates what a layout needs."
)


def follow_launcher() -> None:
    """torchrun puts workers in sessions of their own, where they would outlive it and hold the run folder."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        Thread(target=watch, daemon=True).start()


@contextmanager
def ending_together() -> Iterator[None]:
    many = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if many:
        Thread(target=_watch_peers, daemon=True).start()
    try:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or any(
                text in str(error) for text in ("out of memory", "allocate memory")
            ):
                raise RunError(_OUT_OF_MEMORY) from None
            raise
    except Exception as error:
        if many and _store():
            _fail(error)
        raise


def _store() -> Any:
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store() if dist.is_initialized() else None


def _fail(error: Exception) -> NoReturn:
    """The first rank to fail speaks. The others' errors are the same one, or follow from it."""
    status = error.exit_status if isinstance(error, UserError) else 1
    with suppress(RuntimeError):  # the store has gone, with a rank that spoke
        if isinstance(error, UserError) and error.agreed and os.environ["RANK"] != "0":
            time.sleep(20)  # the first rank is still writing the report
        if _store().add("opdv/failed", 1) == 1:
            text = (
                f"error: {error}\n"
                if isinstance(error, UserError)
                else "".join(traceback.format_exception(error))
            )
            print(
                text if isinstance(error, UserError) else f"rank {os.environ['RANK']} failed:\n{text}",
                end="",
                file=sys.stderr,
            )
            sys.stderr.flush()
            _store().add("opdv/exit", status)
        else:
            time.sleep(5)  # torchrun ends all ranks once one exits, so let the first finish speaking
    os._exit(status)  # a clean exit could wait for ever on a collective


def _watch_peers() -> None:
    """A rank that waits in a collective on another node would otherwise wait until its time-out."""
    import torch.distributed as dist

    while not dist.is_initialized():
        time.sleep(1)
    with suppress(RuntimeError, AttributeError):
        store = _store().clone()  # its own connection, as the main thread may block on the first
        while not (status := store.add("opdv/exit", 0)):
            time.sleep(1)
        os._exit(status)
