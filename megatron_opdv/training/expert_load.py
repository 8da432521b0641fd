"""How evenly a step uses the experts, and how much each pack counts in the load-balancing loss."""

import torch

from megatron_opdv.distributed.world import World
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.packing import Pack


def weigh_balance_loss(packs: list[Pack], coefficient: float, world: World) -> None:
    """Set each micro-batch's coefficient of the MoE load-balancing loss, in proportion to its tokens.

    Over all replicas they add up to `coefficient`, as in Megatron. Every rank calls this.
    """
    if not coefficient:
        return
    replica_tokens = sum(pack.real_tokens for pack in packs) if world.dims.is_replica_leader else 0
    (step_tokens,) = world.all_reduce([replica_tokens])
    for pack in packs:
        pack.segments.balance_weight = coefficient * pack.real_tokens / max(step_tokens, 1)


def take_load_metrics(model: VisionLanguageModel, world: World) -> dict[str, float | None]:
    """Return the metrics of the tokens that the routers have counted, and reset their counts.

    Every rank calls this. A model without experts has no such metrics.

    Returns:
        "experts/max_load", the largest ratio of an expert's tokens to its layer's mean; and
        "experts/idle_fraction", the share of experts that got no token. Both are None if no token was routed.
    """
    experts = model.family.experts
    if not experts:
        return {}
    local = torch.zeros(model.config.num_layers, experts.count, dtype=torch.long, device=model.device)
    for index, layer in zip(model.stage_layers, model.decoder.layers, strict=True):
        if index in experts.layers:
            local[index] = layer.mlp.router.load
            layer.mlp.router.load.zero_()
    totals = world.all_reduce(local.flatten().tolist())
    load = torch.tensor(totals).view(local.shape)[sorted(experts.layers)]  # [layers with experts, experts]
    if not load.any():
        return {"experts/max_load": None, "experts/idle_fraction": None}
    return {
        "experts/max_load": float((load.amax(1) / load.mean(1)).max()),
        "experts/idle_fraction": float((load == 0).double().mean()),
    }
