"""How evenly a step uses the experts, and how much each pack counts in the loss that evens it."""

import torch

from megatron_opdv.distributed.world import World
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.packing import Pack


def weigh_balance(packs: list[Pack], coefficient: float, world: World) -> None:
    """By its share of the step's tokens, as in Megatron."""
    if coefficient:
        (total,) = world.all_reduce([sum(pack.real_tokens for pack in packs) * world.dims.is_replica_leader])
        for pack in packs:
            pack.segments.balance_weight = coefficient * pack.real_tokens / max(total, 1)


def take_load(model: VisionLanguageModel, world: World) -> dict[str, float | None]:
    """The metrics of the student's tokens since the last call."""
    if not (experts := model.family.experts):
        return {}
    load = torch.zeros(model.config.num_layers, experts.count, dtype=torch.long, device=model.device)
    for index, layer in zip(model.stage_layers, model.decoder.layers, strict=True):
        if index in experts.layers:
            load[index] = layer.mlp.router.load
            layer.mlp.router.load.zero_()
    load = torch.tensor(world.all_reduce(load.flatten().tolist())).view(load.shape)[sorted(experts.layers)]
    figures = {"max_load": (load.amax(1) / load.mean(1)).max(), "idle_fraction": (load == 0).double().mean()}
    return {f"experts/{name}": float(each) if load.any() else None for name, each in figures.items()}
