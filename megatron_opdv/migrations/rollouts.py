"""Saved rollouts whose lines lack `data`, the mark of the rows that they answer."""

from pathlib import Path

from megatron_opdv.migrations.run_folder import read_run_config


def data_fingerprint_of_run(folder: Path) -> str | None:
    """Return the fingerprint of the rows that the rollouts in `folder` answer, from their run's config.json.

    The result is None if `folder` is not the `rollouts/` of a run folder.
    """
    if folder.name != "rollouts":
        return None
    config = read_run_config(folder.parent)
    if not config:
        return None
    return config["identity"]["data_path"]
