"""`opdv serve`: replace this process with a vLLM server that the trainer can push weights to."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megatron_opdv.checkpoint.folders import MANIFEST, checksum, latest
from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.rollout.vllm.launch import find_vllm, server_launch
from megatron_opdv.run.decline import refuse_worse_model


def main(argv: Sequence[str]) -> None:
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
    args, extra = parser.parse_known_args(argv)
    if not 0 < args.port < 65536:
        raise UserError(f"--port must be from 1 to 65535, not {args.port}")
    program = find_vllm(args.vllm)
    model = _find(args.hf_model, args.dry_run)
    launch = server_launch(program, model, (args.host, args.port), args.max_model_len, args.lora_rank)
    command = launch.command + [word for word in extra if word != "--"]  # last, so that they win
    if args.dry_run:
        print(
            *(f"{name}={shlex.quote(value)}" for name, value in launch.variables.items()), shlex.join(command)
        )
        return
    model.tensor_files  # noqa: B018 (downloads the weights, and checks that they are whole)
    if args.host not in ("127.0.0.1", "::1", "localhost"):
        print(
            f"warning: whoever can reach {args.host} port {args.port} can replace this server's weights and "
            "call its workers' methods. An API key does not guard those endpoints.",
            file=sys.stderr,
            flush=True,
        )
    try:
        os.execve(program, command, launch.environment())
    except OSError as error:
        raise UserError(f"cannot run {program}: {error.strerror}") from None


def _find(name: str, dry_run: bool) -> HfModel:
    """A run is served as its export, which is made once for each checkpoint."""
    if not (Path(name).is_dir() and (checkpoint := latest(Path(name)))):
        return find_model(name)
    refuse_worse_model(Path(name))
    folder = checkpoint.path.with_name(f"hf_{checkpoint.step:07d}_{checksum(checkpoint.path / MANIFEST):08x}")
    if not (folder.exists() or dry_run):
        from megatron_opdv.checkpoint.export import export

        print(f"exporting {checkpoint.path} to {folder}", file=sys.stderr, flush=True)
        export(checkpoint.path, folder)
    return replace(find_model(folder.with_name("model")), name=name, folder=folder)
