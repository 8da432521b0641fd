"""Folders of responses that `opdv eval` of an earlier release began.

A folder is named by a hash of all that decides a response. Earlier releases hashed only the quick part of the
model's fingerprint. The first also answered one row at a time, and had another name for that engine.

Verdicts need no migration, as each start grades the stored responses again. One without `scoring_rule` was
scored by version 1.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.migrations.fingerprints import quick_part
from megatron_opdv.storage import EVALUATION, Record


class EarlierResponses(NamedTuple):
    """An earlier release's folder of responses, in which `opdv eval` can resume."""

    folder: Path
    identity: Record  # what its settings.json should hold from now on
    batched: bool  # False if rows must be answered one at a time, as rounding differs in a batch


def find_earlier_responses(
    model_name: str,
    identity: Record,
    folder_of: Callable[[Record], Path],
    weight_files: Callable[[], Iterable[Path]],
) -> EarlierResponses | None:
    """Return the folder in which an earlier release stored this model's responses, if there is one.

    Args:
        model_name: The value of --hf-model.
        identity: All that decides a response, as this release stores it in settings.json.
        folder_of: Returns the folder that an identity names.
        weight_files: Returns the files that hold the model's weights.
    """
    fingerprint = identity["weights"]
    unbatched = identity | {"engine": identity["engine"].replace("embedded in batches", "embedded")}
    for candidate in (identity, unbatched):
        folder = folder_of(candidate | {"weights": quick_part(fingerprint)})
        if _holds_responses_of(folder, model_name, fingerprint, weight_files):
            return EarlierResponses(folder, candidate, batched=candidate is identity)
    return None


def _holds_responses_of(
    folder: Path, model_name: str, fingerprint: str, weight_files: Callable[[], Iterable[Path]]
) -> bool:
    """Return whether an evaluation folder has stored responses, and they come from this model's weights.

    The "quick part" of a fingerprint, which is all that earlier releases stored, hashes only the config and
    each tensor's first row.
    """
    settings = folder / "settings.json"
    if not settings.exists() or not any(folder.glob("*.jsonl")):
        return False
    stored = EVALUATION.read(settings)
    if stored["weights"] != quick_part(fingerprint):  # a later release has stored the whole one
        return stored["weights"] == fingerprint
    # The quick part cannot tell all models apart, so the weights must also be older than the responses.
    weights_modified = max(path.stat().st_mtime for path in weight_files())
    return stored["model"] == model_name and weights_modified <= settings.stat().st_mtime
