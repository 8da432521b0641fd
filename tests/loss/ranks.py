"""`python -m tests.loss.ranks FOLDER LIBRARY`: four gloo ranks, in groups of 4, 2 and 1, against float64."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_opdv.loss import shard
from megatron_opdv.verify.loss_accuracy import Case, failures, measure, standard_cases
from tests.loss.cases import random_cases
from tests.loss.emulated import as_on_a_gpu

EDGES = [
    *(Case(10, 54, loss=loss) for loss in ("jsd", "scored", "sft", "ppo")),  # shards of nothing but padding
    Case(40, top_k=25, rows="tied"),  # K above a shard's rows, and ties across shards
    Case(40, top_k=41),
    Case(tokens=0, loss="scored", sequence_parallel=True),
    Case(tokens=40, loss="scored", sequence_parallel=True, main_grad=True, dtype=torch.bfloat16),
]


def work(rank, folder, library, cases):
    """Measure `cases` as one of four ranks, and write their failures to FOLDER/RANK.json."""
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=4, timeout=timedelta(seconds=300))
    shard.CHUNK_LOGITS["cpu"] = 20000
    results = {}
    for size in (4, 2, 1):
        group, _ = dist.new_subgroups(size)
        # The groups of one size share out the cases.
        group_index = rank // size
        group_count = 4 // size
        own = cases[group_index::group_count]
        for path in ("pytorch", "kernels"):
            with as_on_a_gpu(library) if path == "kernels" else nullcontext():
                results[f"{size} {path}"] = [failures(case, measure(case, group=group)) for case in own]
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    real_sizes = [replace(case, size=4) for case in standard_cases()[:15:4]]
    cases = [*EDGES, *real_sizes, *random_cases(20)]
    torch.multiprocessing.start_processes(work, (*sys.argv[1:], cases), nprocs=4, start_method="fork")
