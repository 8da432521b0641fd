"""Model fingerprints from before the hash of all the weights.

Today's fingerprint is `QUICK-WHOLE`. Earlier releases stored only QUICK, which covers the config and each
tensor's first row.
"""


def quick_part(fingerprint: str) -> str:
    """Return what an earlier release would have stored for the model with this fingerprint."""
    return fingerprint.partition("-")[0]


def upgrade_fingerprint[T](stored: T, current: str | None) -> T | str:
    """Return `current` if `stored` is its quick part, and else `stored`, so that the two can be compared.

    Args:
        stored: The fingerprint in a stored record, of any release.
        current: The fingerprint of the model at hand; None if it is not known.
    """
    if current and stored == quick_part(current):
        return current
    return stored
