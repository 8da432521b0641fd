"""What a server must be before a run starts, and what it tells us of itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.rollout.vllm.push import UNTOUCHED, read_stamp
from megatron_opdv.rollout.vllm.servers import PassingError, Refused, Server


@dataclass(frozen=True)
class Facts:
    max_length: int | None
    stamp: str = UNTOUCHED
    has_nccl: bool = True  # where it does not say, trying will tell
    lora_rank: int = 0  # the highest of the adapters that it can be pushed


async def inspect(server: Server, model: HfModel, pushing: bool) -> Facts:
    cards = (await server.call("/v1/models")).get("data")
    if not (isinstance(cards, list) and cards and all(isinstance(card, dict) for card in cards)):
        raise PassingError(f"{server.url} lists no model, so it is no vLLM server")
    if not _holds(cards, model):
        raise UserError(
            f"{server.url} holds {cards[0].get('root') or cards[0].get('id')}, not {model.name}. Start it "
            f"with `opdv serve --hf-model {model.name}`, or give that name to vLLM's --served-model-name."
        )
    length = length if type(length := cards[0].get("max_model_len")) is int else None
    try:
        stamp = await read_stamp(server)
    except Refused as refusal:
        if refusal.status != 404:
            raise
        if not pushing:
            return Facts(length)
        raise UserError(
            f"{server.url} has no weight endpoints. Start it with `opdv serve`, or start vLLM 0.32 or later "
            "with VLLM_SERVER_DEV_MODE=1."
        ) from None
    try:
        info = await server.call("/server_info?config_format=json")
    except PassingError:  # It also lists the server's packages, which fails in some environments.
        return Facts(length, stamp)

    config = _section(info, "vllm_config", server)
    settings, transfer = (
        _section(config, name, server) for name in ("model_config", "weight_transfer_config")
    )
    reload_mode = _section(info, "vllm_env", server).get("VLLM_RELOAD_MODE", "layerwise")
    problems = {
        "reports log-probabilities after sampling settings; start it with --logprobs-mode raw_logprobs": (
            settings.get("logprobs_mode", "raw_logprobs") != "raw_logprobs"
        ),
        "is quantized, so it cannot sample what the trainer computes; start it without --quantization": (
            settings.get("quantization")
        ),
        "would refuse a push without the frozen tensors; start it with VLLM_RELOAD_MODE=layerwise": (
            reload_mode == "direct" or (reload_mode == "auto" and transfer)
        ),
    }
    for problem, found in problems.items():
        if found and pushing:
            raise UserError(f"{server.url} {problem}")
    takes = _section(info, "vllm_env", server).get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    rank = _section(config, "lora_config", server).get("max_lora_rank") if takes else 0
    return Facts(length, stamp, transfer.get("backend") == "nccl", rank if type(rank) is int else 0)


def _section(info: dict[str, Any], name: str, server: Server) -> dict[str, Any]:
    if not isinstance(section := info.get(name) or {}, dict):
        raise UserError(
            f"{server.url}/server_info gives {name} in a form that we do not know. Use vLLM 0.32 to 0.35."
        )
    return section


def _holds(cards: list[dict[str, Any]], model: HfModel) -> bool:
    """Go by the files where we can see the server's folder, and by name where we cannot."""
    root = Path(str(cards[0].get("root")))
    if root.is_absolute() and (root / "config.json").is_file():
        try:
            return root.samefile(model.folder) or find_model(root).fingerprint == model.fingerprint
        except UserError:
            return False
    return any(model.name in (card.get("id"), card.get("root")) for card in cards)
