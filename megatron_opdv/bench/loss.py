"""`opdv bench loss`: time and memory of `topk_jsd`, beside its peers and the bare matrix products."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_opdv.bench.tables import table_head, table_row
from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import UserError

if TYPE_CHECKING:
    from megatron_opdv.bench.loss_contenders import Contenders

# Each contender's title, by the name of its method of `Contenders`.
# "floor" is the lower bound on the time. "Trusted" tokens are those with a non-zero loss weight.
OURS = {
    "floor": "bare matrix products",
    "ours": "`topk_jsd`",
    "ours_in_training": "as in training: teacher scored, into `main_grad`",
}
PEERS = {
    "eager": "eager formula",
    "compiled": "the same under `torch.compile`",
    "liger": "Liger's chunked JSD",
    "eager_on_trusted": "eager formula on the trusted tokens only",
}
TITLES = OURS | PEERS

_COMPILING = ("compiled", "liger")  # contenders whose first call compiles, and so is not measured
# The defaults of the flags that depend on the device.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cuda": {"dtype": "bfloat16", "tokens": 4096, "hidden_size": 2560, "repeats": 10},
    "cpu": {"dtype": "float32", "tokens": 512, "hidden_size": 1024, "repeats": 2},
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the benchmark's arguments. Those that depend on the device are None unless given."""
    parser = argparse.ArgumentParser(prog="opdv bench loss", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="GPU: bfloat16; CPU: float32"
    )
    parser.add_argument("--tokens", type=positive_int, help="half are trusted; GPU: 4096; CPU: 512")
    parser.add_argument("--hidden-size", type=positive_int, help="GPU: 2560; CPU: 1024")
    parser.add_argument("--vocab-size", type=positive_int, default=151936)
    parser.add_argument("--top-k", type=positive_int, default=100)
    parser.add_argument("--repeats", type=positive_int, help="the best is shown; GPU: 10; CPU: 2")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS], help="default: all")
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Measure our loss, and the peers that `args` names.

    Returns:
        `results` has the `seconds` and `peak_mb` of each contender that ran, and `skipped` says why another
        did not. `peak_mb_at_4x` is our peak with four times the tokens. `setting` describes the sizes and
        the machine, and `path` the implementation of our loss that ran.
    """
    import torch

    from megatron_opdv.bench.loss_contenders import Contenders
    from megatron_opdv.bench.meters import peak_bytes
    from megatron_opdv.loss import describe_path

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: torch sees no GPU")
    defaults = _DEFAULTS[device.type]
    tokens = args.tokens or defaults["tokens"]
    hidden_size = args.hidden_size or defaults["hidden_size"]
    dtype = args.dtype or defaults["dtype"]
    repeats = args.repeats or defaults["repeats"]

    def contenders(num_tokens: int) -> Contenders:
        """Draw the inputs for a batch of `num_tokens` tokens."""
        return Contenders(num_tokens, hidden_size, args.vocab_size, args.top_k, device, getattr(torch, dtype))

    names = list(dict.fromkeys([*OURS, *args.peers]))
    results, skipped = _measure(contenders(tokens), names, repeats)
    peak_at_4x = peak_bytes(contenders(4 * tokens).ours, device)

    if device.type == "cuda":
        machine = torch.cuda.get_device_name(device)
    else:
        machine = f"{torch.get_num_threads()} CPU thread(s)"
    sizes = f"{tokens} tokens, half trusted; hidden size {hidden_size}; vocabulary {args.vocab_size}"
    return {
        "setting": f"{sizes}; {dtype}; {machine}",
        "path": describe_path(device),
        "results": results,
        "skipped": skipped,
        "peak_mb_at_4x": peak_at_4x / 2**20,
    }


def _measure(
    contenders: "Contenders", names: Sequence[str], repeats: int
) -> tuple[dict[str, dict[str, float]], dict[str, str]]:
    """Return the peak memory and best time of each contender, and the error of each peer that failed.

    `names` are methods of `contenders`. Both results are dictionaries by those names.
    """
    from megatron_opdv.bench.meters import peak_bytes, seconds

    results = {}
    skipped = {}
    for name in names:
        print(f"warming up: {TITLES[name]}", file=sys.stderr)
        call = getattr(contenders, name)
        try:
            if name in _COMPILING:
                call()
            results[name] = {"peak_mb": peak_bytes(call, contenders.device) / 2**20, "seconds": float("inf")}
        except Exception as error:  # a peer may be missing, lack a compiler or run out of memory
            if name in OURS:
                raise
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]

    # In turns, so that a busy moment does not fall on one contender alone.
    for _ in range(repeats):
        for name, result in results.items():
            elapsed = seconds(getattr(contenders, name), contenders.device)
            result["seconds"] = min(result["seconds"], elapsed)
    return results, skipped


def table(report: dict[str, Any]) -> str:
    """Format the result of `run` as a Markdown table, with its setting and the peers that did not run."""
    results = report["results"]
    lines = [
        f"{report['setting']}. Path: {report['path']}.",
        "",
        table_head("forward and backward", "ms", "÷ `topk_jsd`", "÷ products", "peak MiB"),
    ]
    for name, result in results.items():
        elapsed = result["seconds"]
        row = table_row(
            TITLES[name],
            f"{elapsed * 1000:.1f}",
            f"{elapsed / results['ours']['seconds']:.2f}",
            f"{elapsed / results['floor']['seconds']:.2f}",
            f"{result['peak_mb']:.0f}",
        )
        lines.append(row)
    lines.append("")
    lines.append(f"With four times the tokens, `topk_jsd` peaks at {report['peak_mb_at_4x']:.0f} MiB.")
    for name, reason in report["skipped"].items():
        lines.append(f"Not run: {TITLES[name]} ({reason}).")
    return "\n".join(lines)


def main(argv: Sequence[str]) -> None:
    """Run the benchmark, and print its table."""
    args = parse(argv)
    report = run(args)
    print(table(report))
    if args.json:
        print(json.dumps({"format_version": 1, **report}))
