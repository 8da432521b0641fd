"""Starts a vLLM server on the GPUs of each tensor-parallel group."""

import logging
import math
import os
import shlex
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import UserError
from megatron_opdv.rollout.vllm.colocated import ColocatedServer, free_address
from megatron_opdv.rollout.vllm.launch import MAX_SEQUENCES, find_vllm, server_launch
from megatron_opdv.training.planning.footprint import sampler_needs
from megatron_opdv.training.planning.plan import Plan

log = logging.getLogger(__name__)


def start_servers(plan: Plan, world: World, room: float, stack: ExitStack) -> ServerOptions:
    """Each may take `room` bytes of a GPU while it is awake. They end when `stack` closes."""
    settings, ranks, server = plan.settings, world.dims.tensor.size(), None
    assert settings.servers
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    with world.failing_together():
        if on_node % ranks:
            raise UserError("--colocate-rollouts needs each tensor-parallel group on one node.")
        if world.dims.tensor.rank() == 0:
            gpus, on_gpu = [], ["--enable-sleep-mode", "--tensor-parallel-size", str(ranks)]
            if world.device.type == "cuda":
                gpus = [world.device.index + rank for rank in range(ranks)]
                on_gpu += ["--gpu-memory-utilization", f"{room / torch.cuda.mem_get_info()[1]:.3f}"]
            on_gpu += ["--max-num-seqs", str(max_sequences(plan, room))]
            on_gpu += ["--dtype", "bfloat16" if settings.layout.bf16 else "float32"]
            address, length = (
                free_address(on_node < world.size),
                plan.data.longest_prompt + settings.max_response_length,
            )
            launch = server_launch(find_vllm(None), plan.source, address, length, settings.lora_rank, on_gpu)
            launch.command.extend(shlex.split(settings.vllm_flags))
            log.info("Starting vLLM, which can take minutes. Its log is %s.", settings.save / "vllm_0.log")
            server = ColocatedServer(launch, address, gpus, settings.save / f"vllm_{world.rank}.log")
            stack.enter_context(closing(server)).wait_until_up()
    return replace(settings.servers, urls=tuple(world.all_gather_nonempty(server.url if server else "")))


def max_sequences(plan: Plan, room: float) -> int:
    """The responses that a server with `room` bytes can draw at once, in whole groups."""
    working, group, _ = sampler_needs(plan, stage=0)
    responses = plan.settings.rollouts_per_prompt
    groups = max(1, (room - working) // group) if math.isfinite(room) else MAX_SEQUENCES
    return min(MAX_SEQUENCES, int(groups) * responses)
