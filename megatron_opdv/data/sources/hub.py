"""Tells the name of a data set on the hub from a mistyped path, before `datasets` is imported."""

import re
from pathlib import Path

from megatron_opdv.errors import UserError

_TIMEOUT_SECONDS = 5
_NAME = re.compile(r"(?P<owner>[A-Za-z0-9][\w-]*)/(?P<name>\w[\w.-]*)(:[^:/]*){0,2}", re.ASCII)
_FILE_NAME = re.compile(r"(?i).*\.(jsonl?|ndjson|parquet|[ct]sv|txt|xlsx?|arrow|tar|gz|zip)")


def is_hub_name(path: Path) -> bool:
    """Return whether `path` is OWNER/NAME[:SUBSET[:SPLIT]].

    It is taken for a mistyped path instead if OWNER exists here, or NAME ends like a data file's name.
    """
    match = _NAME.fullmatch(str(path))
    if not match:
        return False
    return not Path(match["owner"]).exists() and not _FILE_NAME.fullmatch(match["name"])


def hub_answers(name: str) -> bool:
    """Ask the hub once about the data set `name`, and return whether the hub could be reached.

    Raises:
        UserError: If the hub answers that it has no such data set.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    repository = name.partition(":")[0]
    try:
        HfApi().dataset_info(repository, timeout=_TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        raise UserError(
            f"data file {name} does not exist, and the hub has no such data set. Check the path; "
            "for a private or gated data set, run `hf auth login`"
        ) from None
    except Exception:  # the client raises many kinds, of several HTTP libraries
        return False
    return True
