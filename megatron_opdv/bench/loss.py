"""`opdv bench loss`: time and memory of `topk_jsd`, beside its peers and the bare matrix products."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import UserError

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


def parse(argv: Sequence[str]) -> argparse.Namespace:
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
    import torch

    from megatron_opdv.bench.loss_contenders import Contenders
    from megatron_opdv.bench.meters import peak_bytes, seconds
    from megatron_opdv.loss import describe_path

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    gpu = device.type == "cuda"
    if gpu and not torch.cuda.is_available():
        raise UserError("--device cuda: torch sees no GPU")
    tokens, size = args.tokens or (4096 if gpu else 512), args.hidden_size or (2560 if gpu else 1024)
    dtype = args.dtype or ("bfloat16" if gpu else "float32")
    shape = size, args.vocab_size, args.top_k, device, getattr(torch, dtype)
    contenders = Contenders(tokens, *shape)

    results: dict[str, dict[str, float]] = {}
    skipped = {}
    for name in dict.fromkeys([*OURS, *args.peers]):
        print(f"warming up: {(OURS | PEERS)[name]}", file=sys.stderr)
        call = getattr(contenders, name)
        try:
            if name in ("compiled", "liger"):
                call()
            results[name] = {"peak_mb": peak_bytes(call, device) / 2**20, "seconds": float("inf")}
        except Exception as error:  # a peer may be missing, lack a compiler or run out of memory
            if name in OURS:
                raise
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    # In turns, so that a busy moment does not fall on one contender alone.
    for _ in range(args.repeats or (10 if gpu else 2)):
        for name, result in results.items():
            result["seconds"] = min(result["seconds"], seconds(getattr(contenders, name), device))
    del contenders, call
    longer = peak_bytes(Contenders(4 * tokens, *shape).ours, device) / 2**20
    machine = torch.cuda.get_device_name(device) if gpu else f"{torch.get_num_threads()} CPU thread(s)"
    sizes = f"{tokens} tokens, half trusted; hidden size {size}; vocabulary {args.vocab_size}"
    setting = f"{sizes}; {dtype}; {machine}"
    path = describe_path(device)
    return {"setting": setting, "path": path, "results": results, "skipped": skipped, "peak_mb_at_4x": longer}


def table(report: dict[str, Any]) -> str:
    results, names = report["results"], OURS | PEERS
    lines = [f"{report['setting']}. Path: {report['path']}.", ""]
    lines += ["| forward and backward | ms | ÷ `topk_jsd` | ÷ products | peak MiB |", "| --- " * 5 + "|"]
    for name, result in results.items():
        time = result["seconds"]
        ratios = " | ".join(f"{time / results[base]['seconds']:.2f}" for base in ("ours", "floor"))
        lines.append(f"| {names[name]} | {time * 1000:.1f} | {ratios} | {result['peak_mb']:.0f} |")
    lines += ["", f"With four times the tokens, `topk_jsd` peaks at {report['peak_mb_at_4x']:.0f} MiB."]
    return "\n".join(lines + [f"Not run: {names[name]} ({why})." for name, why in report["skipped"].items()])


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    report = run(args)
    print(table(report))
    if args.json:
        print(json.dumps({"format_version": 1, **report}))
