"""Starts a vLLM server on the GPUs of each tensor-parallel group.

Such a colocated server sleeps while the trainer works, and so frees its memory. Only --colocate-rollouts
starts one.
"""

import logging
import os
import shlex
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.vllm.colocated import ColocatedServer, free_address
from megatron_opdv.rollout.vllm.launch import find_vllm, server_launch

log = logging.getLogger(__name__)


def start_servers(
    settings: Settings,
    source: HfModel,
    world: World,
    stack: ExitStack,
    *,
    free_bytes: float,
    max_sequences: int,
    longest_prompt: int,
) -> ServerOptions:
    """Start a server from the first rank of each tensor-parallel group, and wait until all answer.

    Every rank calls it.

    Args:
        stack: The servers end when it closes.
        free_bytes: The memory of each GPU that a server may take while it is awake.
        max_sequences: The most responses that a server draws at once.
        longest_prompt: In tokens.

    Returns:
        `settings.servers` with the addresses of all the servers.
    """
    assert settings.servers
    ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    url = ""
    with world.failing_together():
        if ranks_on_node % world.dims.tensor.size():
            raise UserError("--colocate-rollouts needs each tensor-parallel group on one node.")
        if world.dims.tensor.rank() == 0:
            gpu_flags = _gpu_flags(world, free_bytes, max_sequences, settings.layout.bf16)
            address = free_address(across_nodes=ranks_on_node < world.size)
            max_length = longest_prompt + settings.max_response_length
            launch = server_launch(
                find_vllm(named=None), source, address, max_length, settings.lora_rank, gpu_flags
            )
            launch.command.extend(shlex.split(settings.vllm_flags))

            log.info("Starting vLLM, which can take minutes. Its log is %s.", settings.save / "vllm_0.log")
            log_path = settings.save / f"vllm_{world.rank}.log"
            server = ColocatedServer(launch, address, _gpus_of_group(world), log_path)
            stack.enter_context(closing(server))
            server.wait_until_up()
            url = server.url
    urls = world.all_gather_nonempty(url)
    return replace(settings.servers, urls=tuple(urls))


def _gpus_of_group(world: World) -> list[int]:
    """Return the device indices of the tensor-parallel group that this rank leads. A CPU run has none."""
    if world.device.type != "cuda":
        return []
    return [world.device.index + rank for rank in range(world.dims.tensor.size())]


def _gpu_flags(world: World, free_bytes: float, max_sequences: int, bf16: bool) -> list[str]:
    """Return the flags of `vllm serve` that let it share the trainer's GPUs."""
    flags = ["--enable-sleep-mode", "--tensor-parallel-size", str(world.dims.tensor.size())]
    if world.device.type == "cuda":
        _, total_bytes = torch.cuda.mem_get_info()
        flags += ["--gpu-memory-utilization", f"{free_bytes / total_bytes:.3f}"]
    flags += ["--max-num-seqs", str(max_sequences)]
    flags += ["--dtype", "bfloat16" if bf16 else "float32"]
    return flags
