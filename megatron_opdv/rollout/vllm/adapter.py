"""Sends new LoRA adapters to running vLLM servers as a PEFT folder. The base weights stay as they are."""

from contextlib import suppress
from pathlib import Path

from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.rollout.protocol import Weights
from megatron_opdv.rollout.vllm.disk import DiskTransport
from megatron_opdv.rollout.vllm.push import ADAPTER
from megatron_opdv.rollout.vllm.server import Refused, Server
from megatron_opdv.rollout.vllm.servers import Servers


class AdapterTransport(DiskTransport):
    """Writes the adapters under `root`, and has each server load them in place of its last ones."""

    def __init__(self, servers: Servers, root: Path, lora: Lora) -> None:
        super().__init__(servers, root)
        self._lora = lora

    def _write(self, weights: Weights, folder: Path) -> None:
        """Write the LoRA weights to `folder` in PEFT's format."""
        self._lora.write_peft(folder, dict(weights), base_model="")

    async def _load(self, server: Server, folder: Path) -> None:
        """Have the server unload its present LoRA adapter, if any, and load the one in `folder`."""
        # Not `load_inplace`: vLLM keeps that with the adapter, and reads the folder again for every batch.
        with suppress(Refused):  # it has no adapter yet
            await server.send("/v1/unload_lora_adapter", {"lora_name": ADAPTER})
        await server.send("/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})
