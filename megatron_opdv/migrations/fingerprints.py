"""Model fingerprints from before the hash of all the weights.

Today's fingerprint is `QUICK-WHOLE`. Earlier releases stored only QUICK, which covers the config and each
tensor's first row.
"""


def quick_part(fingerprint: str) -> str:
    """Return a fingerprint's first part, which hashes only the config and each tensor's first row.

    Earlier releases stored only this part.
    """
    return fingerprint.partition("-")[0]


def upgrade_fingerprint[T](stored: T, current: str | None) -> T | str:
    """Return `current` if `stored` is the same model's older, shorter fingerprint, and else `stored`.

    Args:
        stored: The fingerprint in a stored record, of any release.
        current: The fingerprint of the model at hand; None if it is not known.
    """
    if current and stored == quick_part(current):
        return current
    return stored
