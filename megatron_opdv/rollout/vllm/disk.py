"""The weight push through a folder that the servers can read.

To push is to send the student's new weights to running vLLM servers. A "stamp" is the unique string that a
push leaves in their weight version. A bucket is a list of tensors of a limited total size.
"""

import secrets
import shutil
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from megatron_opdv.errors import RunError
from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.push import begin_push, buckets, finish_push
from megatron_opdv.rollout.vllm.server import Server, TransientError
from megatron_opdv.rollout.vllm.servers import Servers


class DiskTransport:
    """Writes the weights as safetensors files under `root`, and has each server reload them from there."""

    def __init__(self, servers: Servers, root: Path) -> None:
        self._servers = servers
        self._root = root

    def push(self, weights: Weights, stamp: str) -> None:
        """Give every server the weights, and `stamp` as their version. The files are deleted afterwards.

        Raises:
            RunError: The files cannot be written, or a server cannot load them.
        """
        # A new folder each time: a network file system may show another host an old folder's old content.
        folder = self._root / f"push-{secrets.token_hex(4)}"
        try:
            folder.mkdir(parents=True)
            self._write(weights, folder)
            for path in folder.iterdir():  # safetensors makes them private; the server may be another user's
                path.chmod(folder.stat().st_mode & 0o666)
            self._servers.on_each(partial(self._update, folder=folder, stamp=stamp))
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write the weights to {folder}: {error}; see --weight-push-dir") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        """Do nothing, as nothing is held between pushes."""

    async def _update(self, server: Server, folder: Path, stamp: str) -> None:
        """Pause one server, have it load the weights in `folder`, and resume it with `stamp` as version."""
        await begin_push(server)
        try:
            await self._load(server, folder)
        except TransientError as error:
            message = f"{error} (it must be able to read {folder}; see --weight-push-dir)"
            raise type(error)(message) from None
        await finish_push(server, stamp)

    def _write(self, weights: Weights, folder: Path) -> None:
        """Write a file for each bucket of weights."""
        bucket_bytes = self._servers.options.bucket_mb * 2**20
        for index, bucket in enumerate(buckets(weights, bucket_bytes)):
            tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in bucket}
            save_file(tensors, folder / f"model-{index:05}.safetensors")

    async def _load(self, server: Server, folder: Path) -> None:
        """Have the server read what `_write` wrote."""
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await server.call("/collective_rpc", body)
