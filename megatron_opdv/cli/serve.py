"""`opdv serve`: replace this process with a vLLM server that the trainer can push weights to."""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.errors import UserError

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # the weight and cache endpoints
    "VLLM_RELOAD_MODE": "layerwise",  # the other mode refuses a push that leaves frozen tensors out
}
CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_LENGTH = 18432  # room for Qwen's largest image, which HR-Bench has, with a question and a response


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="opdv serve",
        description="Start a vLLM rollout server. Flags not listed here go to `vllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--hf-model", required=True, help="hub name or folder, as given to the trainer")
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
    parser.add_argument("--dry-run", action="store_true", help="print the command and stop")
    args, extra = parser.parse_known_args(argv)
    if not 0 < args.port < 65536:
        raise UserError(f"--port must be from 1 to 65535, not {args.port}")
    program = find_vllm(args.vllm)

    from megatron_opdv.models.hub import find_model

    model = find_model(args.hf_model)
    length = args.max_model_len or min(_LENGTH, model.config.get_text_config().max_position_embeddings)
    command = [str(program), "serve", str(model.folder), "--served-model-name", model.name]
    command += ["--host", args.host, "--port", str(args.port), "--max-model-len", str(length)]
    command += ["--generation-config", "vllm", "--logprobs-mode", "raw_logprobs"]
    # The trainer sends its pixel limits with each request, and its text parts must be joined with nothing.
    command += ["--trust-request-mm-kwargs", "--chat-template-content-format", "openai"]
    command += ["--limit-mm-per-prompt", '{"video": 0}', "--disable-uvicorn-access-log"]
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if any(program.resolve().parent.parent.glob("lib/python*/site-packages/vllm-*+cpu.dist-info")):
        defaults |= CPU_DEFAULTS
        command += ["--dtype", "float32", "--enforce-eager", "--skip-mm-profiling"]
        command += ["--no-enable-chunked-prefill"]  # the CPU backend dies on part of a seeded prompt
        if model.family == "qwen3_5":  # whose prefix cache needs chunks
            command += ["--no-enable-prefix-caching"]
    else:
        # A push needs room for NCCL and for the largest layer.
        command += ["--weight-transfer-config", '{"backend": "nccl"}', "--gpu-memory-utilization", "0.85"]
    command += [word for word in extra if word != "--"]  # last, so that they win

    variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | ENVIRONMENT
    if args.dry_run:
        print(*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(command))
        return
    model.tensor_files  # noqa: B018 (downloads the weights, and checks that they are whole)
    if args.host not in ("127.0.0.1", "::1", "localhost"):
        print(
            f"warning: whoever can reach {args.host} port {args.port} can replace this server's weights and "
            "call its workers' methods. An API key does not guard those endpoints.",
            file=sys.stderr,
            flush=True,
        )
    # vLLM compiles kernels with programs of its own environment, such as ninja.
    variables["PATH"] = os.pathsep.join([str(program.parent), os.environ.get("PATH", os.defpath)])
    try:
        os.execve(program, command, os.environ | variables)
    except OSError as error:
        raise UserError(f"cannot run {program}: {error.strerror}") from None


def find_vllm(named: str | None) -> Path:
    named = named or os.environ.get("OPDV_VLLM")
    for place in [os.path.expanduser(named)] if named else ["vllm", ".venv-vllm-cuda", ".venv-vllm"]:  # noqa: PTH111
        if found := shutil.which(place) or shutil.which(Path(place, "bin", "vllm")):
            return Path(found).absolute()
    raise UserError(
        (
            f"{named} is neither a program nor an environment with bin/vllm. "
            if named
            else "vLLM was not found. "
        )
        + "It pins its own torch, so it needs its own environment: run `bash tools/setup_vllm.sh` in the "
        "checkout, or install vllm and num2words in one and name its folder with --vllm or OPDV_VLLM."
    )
