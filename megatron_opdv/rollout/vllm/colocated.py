"""A vLLM server on the trainer's own GPUs, which lives exactly as long as the trainer."""

import os
import socket
import subprocess
import time
from pathlib import Path

import httpx

from megatron_opdv.errors import RunError
from megatron_opdv.rollout.vllm.launch import Launch

# Prefixes of the environment variables that the server does not inherit. It must not take torchrun's ranks
# for its own, and its sleep mode cannot use our allocator's settings.
_TRAINER_VARIABLES = (
    "RANK",
    "LOCAL_",
    "WORLD_SIZE",
    "GROUP_",
    "ROLE_",
    "MASTER_",
    "TORCHELASTIC_",
    "PYTORCH_CUDA_ALLOC",
    "PYTORCH_ALLOC",
)
_START_TIMEOUT = 1800  # seconds
_POLL_INTERVAL = 0.5  # seconds
_LOG_LINES_SHOWN = 15


def free_address(across_nodes: bool) -> tuple[str, int]:
    """Return a host and an unused port for a server to listen on.

    The host is loopback. If the run goes `across_nodes`, it is the interface by which this node reaches the
    first node.
    """
    host = "127.0.0.1"
    if across_nodes:
        first_node = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect(first_node)  # sends nothing
            host, _ = route.getsockname()
    with socket.socket() as listener:
        listener.bind((host, 0))
        return listener.getsockname()


class ColocatedServer:
    """Starts a server as a child process.

    Args:
        address: The host and port that `launch` listens on.
        gpus: The trainer's indices of the GPUs that it may use. Empty on a CPU.
        log: The file that its output is appended to.
    """

    def __init__(self, launch: Launch, address: tuple[str, int], gpus: list[int], log: Path) -> None:
        host, port = address
        self.url = f"http://{host}:{port}"
        self._log = log
        with log.open("a") as file:
            self._process = subprocess.Popen(
                launch.command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=_server_environment(launch, gpus),
                start_new_session=True,
            )
        # However the trainer ends, even by kill -9, this pipe closes, and the server and its workers go.
        kill_on_close = ["sh", "-c", f"read _; kill -KILL -{self._process.pid} 2>/dev/null"]
        self._watchdog = subprocess.Popen(kill_on_close, stdin=subprocess.PIPE, start_new_session=True)

    def wait_until_up(self) -> None:
        """Wait until the server reports that it is healthy.

        Raises:
            RunError: It exited, or took too long. The message has the end of its log.
        """
        deadline = time.monotonic() + _START_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
                return
            except httpx.HTTPError:
                time.sleep(_POLL_INTERVAL)
        lines = self._log.read_text(errors="replace").splitlines()
        tail = "\n".join(lines[-_LOG_LINES_SHOWN:])
        raise RunError(f"--colocate-rollouts: vLLM did not start. The last lines of {self._log}:\n{tail}")

    def close(self) -> None:
        """Kill the server and its workers by closing the watchdog's pipe, and wait for the server to exit."""
        self._watchdog.communicate()
        self._process.wait()


def _server_environment(launch: Launch, gpus: list[int]) -> dict[str, str]:
    """Return the launch's environment without the trainer's own variables, and with only `gpus` visible."""
    environment = {}
    for name, value in launch.environment().items():
        if not name.startswith(_TRAINER_VARIABLES):
            environment[name] = value
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible:
            visible_names = visible.split(",")
            names = [visible_names[gpu] for gpu in gpus]
        else:
            names = [str(gpu) for gpu in gpus]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return environment
