"""The command that starts a vLLM server which the trainer can use.

To "push" is to send the student's new weights, or its LoRA adapters, to a running server.
"""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel

# vLLM's default on an H100 is 1,024, and it will not start unless its cache holds a recurrent state for each.
MAX_SEQUENCES = 256
_DEFAULT_MAX_LENGTH = 18432  # fits Qwen's largest image, which HR-Bench has, with a question and a response
_LORA_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes

_REQUIRED_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # the weight and cache endpoints
    "VLLM_RELOAD_MODE": "layerwise",  # the other mode refuses a push that leaves frozen tensors out
}
_CPU_DEFAULT_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# For a server with GPUs of its own. It leaves memory for NCCL and for the largest layer, which a push needs.
_DEDICATED_GPU_FLAGS = ("--weight-transfer-config", '{"backend": "nccl"}', "--gpu-memory-utilization", "0.85")


class Launch(NamedTuple):
    """How to start a server.

    Attributes:
        command: The vllm program and its arguments.
        variables: The environment variables to set for it.
    """

    command: list[str]
    variables: dict[str, str]

    def environment(self) -> dict[str, str]:
        """Return this process's environment with `variables`, and with the program's folder first on PATH."""
        # vLLM compiles kernels with programs of its own environment, such as ninja.
        program_folder = Path(self.command[0]).parent
        path = os.pathsep.join([str(program_folder), os.environ.get("PATH", os.defpath)])
        return os.environ | self.variables | {"PATH": path}

    def shell_line(self) -> str:
        """Return the variables and the command as one line for a shell."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(self.command)])

    def replace_process(self) -> NoReturn:
        """Turn this process into the server. Raise UserError if the program cannot be run."""
        program = self.command[0]
        try:
            os.execve(program, self.command, self.environment())
        except OSError as error:
            raise UserError(f"cannot run {program}: {error.strerror}") from None


def server_launch(
    program: Path,
    model: HfModel,
    address: tuple[str, int],
    max_length: int | None = None,
    lora_rank: int | None = None,
    gpu_flags: Sequence[str] = _DEDICATED_GPU_FLAGS,
) -> Launch:
    """Return how to serve `model` so that the trainer can sample from it and push weights to it.

    Args:
        program: The vllm program; see `find_vllm`.
        address: The host and port to listen on.
        max_length: The most tokens of prompt and response. By default 18432, if the model allows that.
        lora_rank: The highest rank of the adapters that will be pushed, if any will.
        gpu_flags: Further flags of `vllm serve`, which are left out for a CPU build.
    """
    host, port = address
    if not max_length:
        max_length = min(_DEFAULT_MAX_LENGTH, model.config.get_text_config().max_position_embeddings)
    command = [str(program), "serve", str(model.folder), "--served-model-name", model.name]
    command += ["--host", host, "--port", str(port), "--max-model-len", str(max_length)]
    command += ["--generation-config", "vllm", "--logprobs-mode", "raw_logprobs"]
    # The trainer sends its pixel limits with each request, and its text parts must be joined with nothing.
    command += ["--trust-request-mm-kwargs", "--chat-template-content-format", "openai"]
    command += ["--limit-mm-per-prompt", '{"video": 0, "audio": 0}', "--disable-uvicorn-access-log"]
    defaults = {"VLLM_NO_USAGE_STATS": "1"}  # variables whose values the user's environment overrides

    is_recurrent = model.has_recurrent_layers
    if _is_cpu_build(program):
        defaults |= _CPU_DEFAULT_VARIABLES
        command += ["--dtype", "float32", "--enforce-eager", "--skip-mm-profiling"]
        command += ["--no-enable-chunked-prefill"]  # the CPU backend dies on part of a seeded prompt
        if is_recurrent:  # its prefix cache needs chunks
            command += ["--no-enable-prefix-caching"]
    else:
        command += gpu_flags
        if is_recurrent and "--max-num-seqs" not in gpu_flags:
            command += ["--max-num-seqs", str(MAX_SEQUENCES)]

    rank_limit = lora_rank_limit(lora_rank) if lora_rank else None
    if rank_limit:
        command += ["--enable-lora", "--max-lora-rank", str(rank_limit)]
        defaults["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"

    variables = {name: os.environ.get(name, default) for name, default in defaults.items()}
    return Launch(command, variables | _REQUIRED_VARIABLES)


def lora_rank_limit(rank: int) -> int | None:
    """Return the lowest --max-lora-rank that admits this rank, if vLLM has one."""
    return next((limit for limit in _LORA_RANK_LIMITS if limit >= rank), None)


def find_vllm(named: str | None) -> Path:
    """Return the absolute path of the vllm program.

    Args:
        named: The program, or the environment that holds it. By default that is $OPDV_VLLM, and without it
            PATH and the environments that the setup scripts make are searched.

    Raises:
        UserError: There is none.
    """
    named = named or os.environ.get("OPDV_VLLM")
    if named:
        candidates = [os.path.expanduser(named)]  # noqa: PTH111
        problem = f"{named} is neither a program nor an environment with bin/vllm."
    else:
        candidates = ["vllm", ".venv-vllm-cuda", ".venv-vllm"]
        problem = "vLLM was not found."
    for candidate in candidates:
        found = shutil.which(candidate) or shutil.which(Path(candidate, "bin", "vllm"))
        if found:
            return Path(found).absolute()
    raise UserError(
        f"{problem} It pins its own torch, so it needs its own environment: run `bash tools/setup_vllm.sh` "
        "in the checkout, or install vllm and num2words in one and name its folder with --vllm or OPDV_VLLM."
    )


def _is_cpu_build(program: Path) -> bool:
    """Return whether the environment of this vllm program holds vLLM's build for CPUs."""
    environment = program.resolve().parent.parent
    return any(environment.glob("lib/python*/site-packages/vllm-*+cpu.dist-info"))
