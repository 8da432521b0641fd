"""A vLLM server on the trainer's own GPUs, which lives exactly as long as the trainer."""

import os
import socket
import subprocess
import time
from pathlib import Path

import httpx

from megatron_opdv.errors import RunError
from megatron_opdv.rollout.vllm.launch import Launch

# The server must not take torchrun's ranks for its own, and its sleep cannot use our allocator's settings.
_OURS = (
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
_START_SECONDS = 1800


def free_address(across_nodes: bool) -> tuple[str, int]:
    """On loopback; or if `across_nodes`, on the interface by which this node reaches the first."""
    host = "127.0.0.1"
    if across_nodes:
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # sends nothing
            host = route.getsockname()[0]
    with socket.socket() as probe:
        probe.bind((host, 0))
        return probe.getsockname()


class ColocatedServer:
    def __init__(self, launch: Launch, address: tuple[str, int], gpus: list[int], log: Path) -> None:
        self.url, self._log = f"http://{address[0]}:{address[1]}", log
        environment = {
            name: value for name, value in launch.environment().items() if not name.startswith(_OURS)
        }
        if gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                visible.split(",")[i] if visible else str(i) for i in gpus
            )
        with log.open("a") as file:
            self._process = subprocess.Popen(
                launch.command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
            )
        # However the trainer ends, even by kill -9, this pipe closes, and the server and its workers go.
        watch = ["sh", "-c", f"read _; kill -KILL -{self._process.pid} 2>/dev/null"]
        self._guard = subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True)

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
                return
            except httpx.HTTPError:
                time.sleep(0.5)
        last = "\n".join(self._log.read_text(errors="replace").splitlines()[-15:])
        raise RunError(f"--colocate-rollouts: vLLM did not start. The last lines of {self._log}:\n{last}")

    def close(self) -> None:
        self._guard.communicate()
        self._process.wait()
