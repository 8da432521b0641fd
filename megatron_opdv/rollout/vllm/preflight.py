"""What a server must be before a run starts, and what it reports of itself.

To "push" is to send the student's new weights to a running vLLM server. A "stamp" is the unique string
that a push leaves in the server's weight version.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_opdv.errors import UserError
from megatron_opdv.models.families.registry import family_class
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.rollout.vllm.push import UNTOUCHED, read_stamp
from megatron_opdv.rollout.vllm.server import Refused, Server, TransientError

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class ServerInfo:
    """What a server reports of itself.

    Attributes:
        max_length: The most tokens of prompt and response that it takes, if it says.
        stamp: Its weight version; see `push.py`.
        has_nccl: Whether it can take weights over NCCL. True where it does not say, as trying will tell.
        lora_rank: The highest rank of adapters that it can be pushed, or 0 if it takes none.
    """

    max_length: int | None
    stamp: str = UNTOUCHED
    has_nccl: bool = True
    lora_rank: int = 0


async def inspect(server: Server, model: HfModel, pushing: bool) -> ServerInfo:
    """Ask a server about itself.

    Args:
        pushing: Whether the trainer will send it new weights, for which it must meet more conditions.

    Raises:
        UserError: It holds another model than `model`, would compute it wrongly, or cannot serve a run that
            pushes.
    """
    card = await _model_card(server, model)
    max_length = card.get("max_model_len")
    if type(max_length) is not int:
        max_length = None

    try:
        stamp = await read_stamp(server)
    except Refused as refusal:
        if refusal.status != 404:
            raise
        if not pushing:
            return ServerInfo(max_length)
        raise UserError(
            f"{server.url} has no weight endpoints. Start it with `opdv serve`, or start vLLM 0.32 or later "
            "with VLLM_SERVER_DEV_MODE=1."
        ) from None

    try:
        reply = await server.call("/server_info?config_format=json")
    except TransientError:  # It also lists the server's packages, which fails in some environments.
        return ServerInfo(max_length, stamp)
    config = _section(reply, "vllm_config", server)
    model_config = _section(config, "model_config", server)
    transfer_config = _section(config, "weight_transfer_config", server)
    environment = _section(reply, "vllm_env", server)
    worker_class = _section(config, "parallel_config", server).get("worker_cls")
    if str(worker_class).endswith("CPUWorker"):  # the reply leaves the device's type out
        _require_causal_images(server.url, model)
    if pushing:
        _require_fit_for_training(server.url, model_config, transfer_config, environment)

    lora_rank = 0
    if environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        max_lora_rank = _section(config, "lora_config", server).get("max_lora_rank")
        if type(max_lora_rank) is int:
            lora_rank = max_lora_rank
    has_nccl = transfer_config.get("backend") == "nccl"
    return ServerInfo(max_length, stamp, has_nccl, lora_rank)


async def _model_card(server: Server, model: HfModel) -> JsonObject:
    """Return the first entry of the server's list of models, after checking that it serves `model`."""
    reply = await server.call("/v1/models")
    cards = reply.get("data")
    if not (isinstance(cards, list) and cards and all(isinstance(card, dict) for card in cards)):
        raise TransientError(f"{server.url} lists no model, so it is no vLLM server")
    if not _serves(cards, model):
        served = cards[0].get("root") or cards[0].get("id")
        raise UserError(
            f"{server.url} holds {served}, not {model.name}. Start it with "
            f"`opdv serve --hf-model {model.name}`, or give that name to vLLM's --served-model-name."
        )
    return cards[0]


def _serves(cards: list[JsonObject], model: HfModel) -> bool:
    """Return whether a server's model cards are those of `model`.

    If the server's model folder is visible from here, the files are compared. Otherwise the names are.
    """
    root = Path(str(cards[0].get("root")))
    if root.is_absolute() and (root / "config.json").is_file():
        try:
            return root.samefile(model.folder) or find_model(root).fingerprint == model.fingerprint
        except UserError:
            return False
    return any(model.name in (card.get("id"), card.get("root")) for card in cards)


def _require_causal_images(url: str, model: HfModel) -> None:
    """Raise UserError if the model's images attend both ways, which vLLM's CPU backend ignores unnoticed."""
    if family_class(model.config.model_type).images_attend_both_ways(model.config):
        raise UserError(
            f"{url} is vLLM's CPU backend, which would give wrong answers for {model.name}: it cannot let an "
            "image's tokens see the later ones. Serve it from a GPU, or sample with no server."
        )


def _require_fit_for_training(
    url: str, model_config: JsonObject, transfer_config: JsonObject, environment: JsonObject
) -> None:
    """Raise UserError if these sections of /server_info show a setting that a training run cannot use."""
    if model_config.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
        raise UserError(
            f"{url} reports log-probabilities after sampling settings; "
            "start it with --logprobs-mode raw_logprobs"
        )
    if model_config.get("quantization"):
        raise UserError(
            f"{url} is quantized, so it cannot sample what the trainer computes; "
            "start it without --quantization"
        )
    reload_mode = environment.get("VLLM_RELOAD_MODE", "layerwise")
    if reload_mode == "direct" or (reload_mode == "auto" and transfer_config):
        raise UserError(
            f"{url} would refuse a push without the frozen tensors; start it with VLLM_RELOAD_MODE=layerwise"
        )


def _section(parent: JsonObject, name: str, server: Server) -> JsonObject:
    """Return a nested object of /server_info. One that is missing counts as empty."""
    section = parent.get(name) or {}
    if not isinstance(section, dict):
        raise UserError(
            f"{server.url}/server_info gives {name} in a form that we do not know. Use vLLM 0.32 to 0.35."
        )
    return section
