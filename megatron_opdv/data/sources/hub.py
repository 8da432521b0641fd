"""Tells the name of a data set on the hub from a mistyped path, before `datasets` is imported."""

import re
from pathlib import Path

from megatron_opdv.errors import UserError

_TIMEOUT_SECONDS = 5
_NAME = re.compile(r"(?P<owner>[A-Za-z0-9][\w-]*)/(?P<name>\w[\w.-]*)(:[^:/]*){0,2}", re.ASCII)
_FILE_NAME = re.compile(r"(?i).*\.(jsonl?|ndjson|parquet|[ct]sv|txt|xlsx?|arrow|tar|gz|zip)")


def is_hub_name(path: Path) -> bool:
    """Whether it is OWNER/NAME[:SUBSET[:SPLIT]], where OWNER is no local folder and NAME no file's name."""
    match = _NAME.fullmatch(str(path))
    return bool(match and not Path(match["owner"]).exists() and not _FILE_NAME.fullmatch(match["name"]))


def hub_answers(name: str) -> bool:
    """Ask the hub once for the data set. False if it cannot be reached; a UserError if it has none such."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        HfApi().dataset_info(name.partition(":")[0], timeout=_TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        raise UserError(
            f"data file {name} does not exist, and the hub has no such data set. Check the path; "
            "for a private or gated data set, run `hf auth login`"
        ) from None
    except Exception:  # the client raises many kinds, of several HTTP libraries
        return False
    return True
