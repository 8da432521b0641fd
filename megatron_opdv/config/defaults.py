"""The defaults that depend on other flags, on the method or on the machine."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from megatron_opdv.config.registry import CHOICES
from megatron_opdv.errors import UserError

# The best learning rate for adapters is about this many times that of full training, whatever their rank.
ADAPTER_LR_FACTOR = 10
_CPU_FEATURE_CACHE_MB = 2048


def dependent_defaults(given: Mapping[str, Any], declared: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that differ from the declared ones under these flags.

    Args:
        given: The flags that the user gave, by name.
        declared: The default that each field of the settings declares.
    """
    method = CHOICES["method"][given.get("method", declared["method"])]
    defaults = {name: value for name, value in method.defaults.items() if name in declared}
    if _has_adapters(given):
        defaults["lr"] = ADAPTER_LR_FACTOR * defaults.get("lr", declared["lr"])
    # A user who sets the interval keeps every checkpoint. At the default one, they would fill the disk.
    if "save_interval" not in given:
        defaults.setdefault("keep_checkpoints", 2)
    if "feature_cache_mb" not in given and _gains_from_feature_cache({**defaults, **given}):
        defaults.setdefault("feature_cache_mb", _CPU_FEATURE_CACHE_MB)
    return defaults


def can_use_transformer_engine(given: Mapping[str, Any]) -> bool:
    """Return whether this machine and these flags allow Transformer Engine's layers.

    Raises:
        UserError: The flags ask for both adapters and layers other than Megatron's local ones.
    """
    implementation = given.get("transformer_impl")
    if _has_adapters(given):
        if implementation not in (None, "local"):
            raise UserError(
                "adapters need --transformer-impl local: the other layers hide their inputs. Remove the flag."
            )
        return False
    return implementation != "local" and find_spec("transformer_engine") is not None and _has_cuda()


def _has_adapters(given: Mapping[str, Any]) -> bool:
    return "lora_rank" in given or "lora_init" in given


def _gains_from_feature_cache(flags: Mapping[str, Any]) -> bool:
    """Return whether caching images' features pays: with a frozen encoder, sampling in-process on a CPU.

    On a GPU an image takes milliseconds to encode, and a few rows of the paper's shape would fill the cache.

    Args:
        flags: The user's flags, and the method's defaults.
    """
    other_engines = {"rollout_url", "colocate_rollouts", "replay_rollouts"}
    if other_engines & flags.keys():
        return False
    has_frozen_teacher = "teacher_hf_model" in flags or flags.get("teacher_ema_rate") == 0
    if flags.get("vision_encoder") == "trained" and not has_frozen_teacher:
        return False
    return not _has_cuda()


def _has_cuda() -> bool:
    import torch  # as late as possible, since it takes seconds

    return torch.cuda.is_available()
