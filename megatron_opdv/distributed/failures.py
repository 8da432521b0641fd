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
# Counters in the ranks' shared store.
_FAILED_RANKS = "opdv/failed"
_EXIT_STATUS = "opdv/exit"


def follow_launcher() -> None:
    """Exit when torchrun dies. Its workers would otherwise outlive it and keep the run folder locked.

    It starts a thread that watches the parent's process id. Outside torchrun it does nothing.
    """
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        Thread(target=watch, daemon=True).start()


@contextmanager
def ending_together() -> Iterator[None]:
    """Among several ranks, show the block's error and end the process; end it too if another rank fails.

    In a lone process the error is raised. Either way, running out of memory becomes a RunError with advice.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        Thread(target=_watch_peers, daemon=True).start()
    try:
        with explaining_out_of_memory():
            yield
    except Exception as error:
        if _store():  # there are several ranks
            os._exit(show_once(error))  # a clean exit could wait for ever on a collective
        raise


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Re-raise the block's out-of-memory error, of the host or a GPU, as a RunError that names flags."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            raise RunError(_OUT_OF_MEMORY) from None
        raise


def show_once(error: Exception) -> int:
    """Show the error of the first rank to fail, as the others' follow from it. Return the exit status.

    A rank that is not the first to fail prints nothing. One that expects rank 0 to show the same error waits
    first, and shows it only if no other rank has by then.
    """
    if isinstance(error, OpdvError):
        status = error.exit_status
        text = f"error: {error}"
    else:
        status = 1
        text = f"rank {os.environ.get('RANK')} failed:\n{''.join(traceback.format_exception(error))}"
    if _another_rank_shows(error):
        time.sleep(30)  # let it exit first: it may still be writing the report
    store = _store()
    with suppress(RuntimeError):  # the store is gone if its rank has already shown the error and exited
        another_rank_failed_first = store and store.add(_FAILED_RANKS, 1) > 1
        if another_rank_failed_first:
            time.sleep(5)  # torchrun ends all ranks once one exits, so let the first finish
            return status
        print(text, file=sys.stderr, flush=True)
        if store:
            store.add(_EXIT_STATUS, status)  # the other ranks poll this, and exit with it
    return status


def _another_rank_shows(error: Exception) -> bool:
    """Whether this is not the first rank, and the first is known to have the same error."""
    if not _store():  # before the ranks join, they all make the same checks
        return os.environ.get("LOCAL_RANK", "0") != "0"
    on_all_ranks = isinstance(error, OpdvError) and error.on_all_ranks
    return on_all_ranks and os.environ.get("RANK", "0") != "0"


def _store() -> Any:
    """The key-value store that several ranks share once they have joined, or None. It imports no torch."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    return dist.distributed_c10d._get_default_store()


def _watch_peers() -> None:
    """Exit when another rank fails. On another node we would otherwise wait for a collective's time-out."""
    import torch.distributed as dist

    while not dist.is_initialized():
        time.sleep(1)
    with suppress(RuntimeError, AttributeError):
        store = _store().clone()  # its own connection, as the main thread may block on the first
        while True:
            status = store.add(_EXIT_STATUS, 0)  # adding 0 reads it without waiting for it to be set
            if status:
                os._exit(status)
            time.sleep(1)
