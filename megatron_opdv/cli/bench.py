"""`opdv bench`: each benchmark is a module of `megatron_opdv.bench` with `main(argv)`."""

import argparse
import importlib
import logging
from collections.abc import Sequence

from megatron_opdv.cli.allocator import keep_freed_memory
from megatron_opdv.quiet import quiet_megatron

# The "embedded sampler" is the in-process generation engine. Its "floor" is the time that reading the bytes
# it needs would take at the memory's bandwidth.
BENCHMARKS = {
    "step": "a training step, beside a plain transformers implementation",
    "save": "how long a save holds training up, with and without --async-save",
    "rollout": "the embedded sampler, beside transformers' generate and its floor in bytes",
    "loss": "the loss, beside other implementations and the bare matrix products",
    "methods": "the methods and ablations with real weights, on the demo task or your own rows",
}


def main(argv: Sequence[str]) -> int | None:
    """Run the benchmark that the first argument names, with the other arguments."""
    listing = "\n".join(f"  {name:10}{text}" for name, text in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        prog="opdv bench",
        epilog=f"benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("benchmark", choices=BENCHMARKS)
    name = parser.parse_args(argv[:1]).benchmark
    quiet_megatron()
    keep_freed_memory()  # as in training, and for the baselines too
    logging.getLogger("megatron_opdv").setLevel(logging.ERROR)
    module = importlib.import_module(f"megatron_opdv.bench.{name}")
    return module.main(argv[1:])
