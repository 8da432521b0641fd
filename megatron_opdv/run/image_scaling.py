"""The prompt length to which a run scales its images, as its identity stores it."""

from megatron_opdv.checkpoint import folders
from megatron_opdv.config.settings import Settings

# The key in a run's identity. It is null with --max-pixels, and absent in runs of earlier releases.
SCALED_TO = "images_scaled_to"


def target_length(settings: Settings, data: str) -> tuple[int | None, bool]:
    """The prompt length that images are scaled to fit, and whether a checkpoint has settled it.

    A run that goes on from a checkpoint, on the rows whose fingerprint is `data`, keeps the length that it
    began with, on any GPU. The length is None if it began without scaling.
    """
    start = folders.latest(settings.save)
    if not start and settings.load and not settings.finetune:
        start = folders.latest(settings.load)
    if not start or start.identity.get("data_path") != data:
        return settings.max_prompt_length, False
    stored = start.identity.get(SCALED_TO)
    if stored is None:
        return None, True
    return min(stored, settings.max_prompt_length), True
