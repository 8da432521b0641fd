"""The prompt length to which a run scales its images, as its identity stores it.

Images are made smaller until their prompt has at most that many tokens. The identity is the record, kept in
every checkpoint, of the flags and hashes that a resumed run must share.
"""

from megatron_opdv.config.settings import Settings
from megatron_opdv.run.start import continued_identity

SCALED_TO = "images_scaled_to"  # the key in a run's identity; null if the run scales no images


def target_length(settings: Settings, data: str) -> tuple[int | None, bool]:
    """Return the prompt length, in tokens, that images are scaled to fit, and whether a checkpoint set it.

    A run that goes on from a checkpoint, on the rows whose fingerprint is `data`, keeps the length that it
    began with, on any GPU, but at most --max-prompt-length. The length is None if it began without scaling.
    Any other run gets --max-prompt-length.
    """
    stored = continued_identity(settings, data)
    if stored is None:
        return settings.max_prompt_length, False
    if stored[SCALED_TO] is None:
        return None, True
    return min(stored[SCALED_TO], settings.max_prompt_length), True
