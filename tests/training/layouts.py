"""Short names for the layout flags that the parity tests combine, and their tolerance."""

TOLERANCE = 1e-4

TP = "--tensor-model-parallel-size=2"
PP = "--pipeline-model-parallel-size=2"
EP = "--expert-model-parallel-size=2"
CP = "--context-parallel-size=2"
SP = "--sequence-parallel"
SHARDED = "--use-distributed-optimizer"
FULL = "--recompute-granularity=full"
REDUCE = "--overlap-grad-reduce --ddp-bucket-size=5000"  # buckets so small that every layer has its own
OVERLAP = f"{REDUCE} {SHARDED} --overlap-param-gather"


def for_ci(runs, layout_of):
    """One run of each layout, with the families taking turns."""
    groups = {}
    for run in runs:
        groups.setdefault(layout_of(run), []).append(run)
    return {group[turn % len(group)] for turn, group in enumerate(groups.values())}
