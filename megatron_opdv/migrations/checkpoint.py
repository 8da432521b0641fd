"""A checkpoint's manifest, opdv.json. The tensors beside it have had one format.

Its `identity` is the flags and hashes that a resume must share, `left_out` the bad rows that the run dropped,
and `image_limits` the bounds on an image's pixels that it was trained with.
"""

from dataclasses import asdict
from pathlib import Path

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.migrations.run_folder import read_run_config, upgrade_identity
from megatron_opdv.storage import Record


def upgrade_manifest(manifest: Record) -> Record:
    """Return a manifest with all of today's keys. `left_out` and `image_limits` are None if not stored.

    Raises:
        KeyError: If the manifest lacks its identity.
    """
    upgraded = {"left_out": None, "image_limits": None} | manifest
    upgraded["identity"] = upgrade_identity(manifest["identity"])
    if manifest["format_version"] <= 1:  # adapters came with version 2
        upgraded["lora"] = None
    return upgraded


def image_limits_of_run(checkpoint: Path, step: int) -> Record:
    """Return the `image_limits` of a checkpoint whose manifest has none.

    The first release kept them only in the run's config.json. This is not part of `upgrade_manifest`, so that
    a checkpoint can be loaded whatever state that file is in.

    Args:
        checkpoint: The checkpoint's folder.
        step: Its step. Step 0 is an imported model, which has no limits.
    """
    config = read_run_config(checkpoint.parent) if step else {}
    return asdict(ImageLimits.of(config.get("settings", {})))
