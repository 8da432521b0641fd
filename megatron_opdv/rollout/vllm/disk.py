"""The weight push through a folder that the servers can read."""

import secrets
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from megatron_opdv.errors import RunError
from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.push import begin, buckets, finish
from megatron_opdv.rollout.vllm.servers import PassingError, Server, Servers


class DiskTransport:
    def __init__(self, servers: Servers, root: Path) -> None:
        self._servers, self._root = servers, root

    def push(self, weights: Weights, stamp: str) -> None:
        # A new folder each time: a network file system may show another host an old folder's old content.
        folder = self._root / f"push-{secrets.token_hex(4)}"

        async def load(server: Server) -> None:
            await begin(server)
            try:
                await self._load(server, folder)
            except PassingError as error:
                raise type(error)(
                    f"{error} (it must be able to read {folder}; see --weight-push-dir)"
                ) from None
            await finish(server, stamp)

        try:
            folder.mkdir(parents=True)
            self._write(weights, folder)
            for path in folder.iterdir():  # safetensors makes them private; the server may be another user's
                path.chmod(folder.stat().st_mode & 0o666)
            self._servers.on_each(load)
        except (OSError, SafetensorError) as error:
            raise RunError(f"cannot write the weights to {folder}: {error}; see --weight-push-dir") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        pass

    def _write(self, weights: Weights, folder: Path) -> None:
        for index, bucket in enumerate(buckets(weights, self._servers.options.bucket_mb * 2**20)):
            tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in bucket}
            save_file(tensors, folder / f"model-{index:05}.safetensors")

    async def _load(self, server: Server, folder: Path) -> None:
        await server.call(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        )
