"""Whether a tuning trains the vision encoder too.

On rows with boxes the student must learn where to look, and with a frozen encoder it learns far less of that.
docs/reference/measurements.md has the trials.
"""

import logging

from megatron_opdv.checkpoint import folders
from megatron_opdv.config.parser import merge_flags
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.views import CROP_VIEWS
from megatron_opdv.gpu import has_gpu
from megatron_opdv.models.hub import HfModel
from megatron_opdv.tuning.machine import all_weights_can_train
from megatron_opdv.tuning.recipe import Flags

log = logging.getLogger(__name__)

_TRAINED: Flags = {"vision_encoder": "trained", "encoder_lr_scale": 0.3}
_CPU_MICRO_BATCH_SIZE = 2  # fewer of the encoder's activations are in memory at once


def encoder_flags(flags: Flags, given: Flags, model: HfModel) -> Flags:
    """Return the flags that train the encoder, or none if it is to stay frozen.

    The user's --vision-encoder decides, or else the run of --load. Otherwise it trains where that is measured
    to help and fits the machine: under seq-kd, from a crop, with no adapters.

    Args:
        flags: All the run's flags so far, with the teacher's view.
        given: Those of them that are the user's.
    """
    settings = Settings(**flags)
    trained = _TRAINED if has_gpu() else _TRAINED | {"micro_batch_size": _CPU_MICRO_BATCH_SIZE}
    required = given.get("vision_encoder") or _encoder_of_loaded_run(settings)
    if required:
        return trained if required == "trained" else {}

    if settings.method != "seq-kd" or settings.positive_view not in CROP_VIEWS or settings.has_adapters:
        return {}
    if not all_weights_can_train(merge_flags(flags, trained, given), given, model):
        log.warning("The vision encoder stays frozen to fit this machine's memory. Expect a smaller gain.")
        return {}
    return trained


def _encoder_of_loaded_run(settings: Settings) -> str | None:
    """The --vision-encoder of the run that --load names. An imported model has none, and suits either."""
    checkpoint = folders.latest(settings.load) if settings.load else None
    return checkpoint.identity.get("vision_encoder") if checkpoint else None
