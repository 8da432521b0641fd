"""The command that starts a vLLM server which the trainer can use."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",  # the weight and cache endpoints
    "VLLM_RELOAD_MODE": "layerwise",  # the other mode refuses a push that leaves frozen tensors out
}
CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_LENGTH = 18432  # room for Qwen's largest image, which HR-Bench has, with a question and a response
# vLLM's default on an H100 is 1,024, and it will not start unless its cache holds a recurrent state for each.
MAX_SEQUENCES = 256
_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512  # the limits that vLLM takes


class Launch(NamedTuple):
    command: list[str]
    variables: dict[str, str]

    def environment(self) -> dict[str, str]:
        # vLLM compiles kernels with programs of its own environment, such as ninja.
        path = os.pathsep.join([str(Path(self.command[0]).parent), os.environ.get("PATH", os.defpath)])
        return os.environ | self.variables | {"PATH": path}


def server_launch(
    program: Path,
    model: HfModel,
    address: tuple[str, int],
    length: int | None = None,
    lora_rank: int | None = None,
    on_gpu: Sequence[str] = (
        "--weight-transfer-config",
        '{"backend": "nccl"}',
        "--gpu-memory-utilization",
        "0.85",
    ),
) -> Launch:
    """The default `on_gpu` leaves room for NCCL and for the largest layer, which a push needs."""
    length = length or min(_LENGTH, model.config.get_text_config().max_position_embeddings)
    command = [str(program), "serve", str(model.folder), "--served-model-name", model.name]
    command += ["--host", address[0], "--port", str(address[1]), "--max-model-len", str(length)]
    command += ["--generation-config", "vllm", "--logprobs-mode", "raw_logprobs"]
    # The trainer sends its pixel limits with each request, and its text parts must be joined with nothing.
    command += ["--trust-request-mm-kwargs", "--chat-template-content-format", "openai"]
    command += ["--limit-mm-per-prompt", '{"video": 0}', "--disable-uvicorn-access-log"]
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if any(program.resolve().parent.parent.glob("lib/python*/site-packages/vllm-*+cpu.dist-info")):
        defaults |= CPU_DEFAULTS
        command += ["--dtype", "float32", "--enforce-eager", "--skip-mm-profiling"]
        command += ["--no-enable-chunked-prefill"]  # the CPU backend dies on part of a seeded prompt
        if model.family.startswith("qwen3_5"):  # whose prefix cache needs chunks
            command += ["--no-enable-prefix-caching"]
    else:
        command += on_gpu
        if model.family.startswith("qwen3_5") and "--max-num-seqs" not in on_gpu:
            command += ["--max-num-seqs", str(MAX_SEQUENCES)]
    if limit := lora_rank and lora_rank_limit(lora_rank):
        command += ["--enable-lora", "--max-lora-rank", str(limit)]
        defaults["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    return Launch(
        command, {name: os.environ.get(name, value) for name, value in defaults.items()} | ENVIRONMENT
    )


def lora_rank_limit(rank: int) -> int | None:
    """Return the lowest --max-lora-rank that admits this rank, if vLLM has one."""
    return next((limit for limit in _LORA_RANKS if limit >= rank), None)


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
