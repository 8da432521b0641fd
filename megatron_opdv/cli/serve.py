"""`opdv serve`: replace this process with a vLLM server that the trainer can push weights to."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from megatron_opdv.config.flags import positive_int
from megatron_opdv.run.serving import prepare_server


def main(argv: Sequence[str]) -> None:
    """Replace this process with the vLLM server that `argv` describes. With --dry-run, print its command."""
    args, vllm_flags = _parser().parse_known_args(argv)
    launch = prepare_server(
        args.hf_model,
        (args.host, args.port),
        show=partial(print, file=sys.stderr, flush=True),
        vllm=args.vllm,
        max_length=args.max_model_len,
        lora_rank=args.lora_rank,
        vllm_flags=[word for word in vllm_flags if word != "--"],
        dry_run=args.dry_run,
    )
    if args.dry_run:
        print(launch.shell_line())
    else:
        launch.replace_process()


def _parser() -> argparse.ArgumentParser:
    """Return the parser of the flags that `opdv serve` reads itself. The others go to `vllm serve`."""
    parser = argparse.ArgumentParser(
        prog="opdv serve",
        description="Start a vLLM rollout server. Flags not listed here go to `vllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--hf-model", required=True, help="hub name or folder, as given to the trainer; or a run folder"
    )
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    parser.add_argument(
        "--max-model-len",
        type=int,
        help="tokens of prompt and response (default: 18432, if the model allows)",
    )
    parser.add_argument(
        "--vllm", help="the vllm program or its environment (default: $OPDV_VLLM, PATH, ./.venv-vllm*)"
    )
    parser.add_argument("--lora-rank", type=positive_int, help="take pushes of adapters up to this rank")
    parser.add_argument("--dry-run", action="store_true", help="print the command and stop")
    return parser
