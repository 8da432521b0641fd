"""Ends all ranks when one fails, with its error shown once, and when their launcher is killed."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any

from megatron_opdv.errors import OpdvError, RunError

_OUT_OF_MEMORY = (
    "out of memory. These help: a lower --max-tokens-per-pack or --max-pixels, --recompute-granularity full, "
    "--bf16, --use-distributed-optimizer, --vision-encoder shared, and a higher --tensor-model-parallel-size "
    "with --sequence-parallel. --dry-run estimates what a layout needs."
)


def follow_launcher() -> None:
    """Exit when torchrun dies. Its workers would otherwise outlive it and keep the run folder locked."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        Thread(target=watch, daemon=True).start()


@contextmanager
def ending_together() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        Thread(target=_watch_peers, daemon=True).start()
    try:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
                raise RunError(_OUT_OF_MEMORY) from None
            raise
    except Exception as error:
        if _store():
            os._exit(show_once(error))  # a clean exit could wait for ever on a collective
        raise


def show_once(error: Exception) -> int:
    """Show the error of the first rank to fail, as the others' follow from it. Return the exit status."""
    status, text = 1, f"rank {os.environ.get('RANK')} failed:\n{''.join(traceback.format_exception(error))}"
    if isinstance(error, OpdvError):
        status, text = error.exit_status, f"error: {error}"
    store = _store()
    # If rank 0 has the same error, wait for it to exit first: it may still be writing the report.
    shared = not store or getattr(error, "on_all_ranks", False)
    if shared and os.environ.get("RANK" if store else "LOCAL_RANK", "0") != "0":
        time.sleep(30)
    with suppress(RuntimeError):  # the store is gone if its rank has already shown the error and exited
        if store and store.add("opdv/failed", 1) > 1:
            time.sleep(5)  # torchrun ends all ranks once one exits, so let the first finish
            return status
        print(text, file=sys.stderr, flush=True)
        if store:
            store.add("opdv/exit", status)
    return status


def _store() -> Any:
    """The store that several ranks share, once they have joined."""
    dist = sys.modules.get("torch.distributed")
    joined = dist and dist.is_initialized() and dist.get_world_size() > 1
    return dist.distributed_c10d._get_default_store() if dist and joined else None


def _watch_peers() -> None:
    """Exit when another rank fails. On another node we would otherwise wait for a collective's time-out."""
    import torch.distributed as dist

    while not dist.is_initialized():
        time.sleep(1)
    with suppress(RuntimeError, AttributeError):
        store = _store().clone()  # its own connection, as the main thread may block on the first
        while not (status := store.add("opdv/exit", 0)):
            time.sleep(1)
        os._exit(status)
