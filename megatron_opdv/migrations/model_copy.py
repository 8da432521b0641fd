"""A run folder's `model/`: one that has no checksums, shares files with the source, or is hashed in part.

That folder is the run's "copy" of the "source", the --hf-model that it began with. Its "index" is
opdv_tensors.json. Each function here serves a copy that an earlier release wrote.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megatron_opdv.migrations.fingerprints import quick_part
from megatron_opdv.models.fingerprint import tensor_hashes
from megatron_opdv.models.hub import load_prompt_builder
from megatron_opdv.storage import Record, copy_whole

_UNTRAINED = "untrained.safetensors"
_BYTE_TOKENS = 256  # a tokenizer with no more tokens than one for each byte has lost its vocabulary


def upgrade_index(index: Record) -> Record:
    """Return the content of an opdv_tensors.json with its `files`, which the first release did not list.

    Such a copy always has the untrained weights. Their checksum is None, as it is not known.
    """
    return {"files": {_UNTRAINED: None}} | index


def find_unreadable_file(folder: Path, index: Record) -> Path | None:
    """Return a file of a run's `model/` folder that cannot be parsed, or None if there is none.

    This checks the first release's folders, whose `index` has no checksums. Any other gives None at once.
    """
    if None not in index["files"].values():
        return None
    for path in [folder / "config.json", folder / _UNTRAINED, *folder.glob("*.json")]:
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            else:
                safe_open(path, "pt")
        except (OSError, ValueError, SafetensorError):
            return path
    if not _has_working_processor(folder):
        return folder / "{chat_template,tokenizer,*processor_config}.*"
    return None


def _has_working_processor(folder: Path) -> bool:
    """Whether a model folder's processor loads, renders its chat template, and has a real vocabulary."""
    try:
        prompts = load_prompt_builder(folder)
        # The fingerprint renders the chat template. A tokenizer that has lost its vocabulary still loads.
        return bool(prompts.fingerprint) and len(prompts.tokenizer) > _BYTE_TOKENS
    except Exception:  # a template or a tokenizer raises many types
        return False


def end_hard_links(weight_files: Iterable[Path]) -> None:
    """Replace each hard-linked weight file of a run's `model/` folder with a real copy.

    Earlier releases linked to the source's weights, so that writing over those changed the run. This is the
    one migration that writes, so only a run that resumes calls it.
    """
    for path in weight_files:
        copy_whole(path, path)


def explain_hard_link(path: Path) -> str | None:
    """Return the error message for a changed file of a run's `model/`, or None if it is no hard link."""
    # A link count of 1 means that no other name leads to this file.
    if not path.is_file() or path.stat().st_nlink == 1:
        return None
    return (
        f"{path} has changed: it is a hard link to the source model's file, which was written over. "
        f"First delete {path}, as copying onto it would overwrite that file too. Then put the weights "
        "that the run began with in its place."
    )


def copy_shows_other_weights(
    index: Record,
    copy_files: list[Path],
    source_files: list[Path],
    source_fingerprint: str,
    *,
    checksum: Callable[[Path], int],
    copy_is_intact: Callable[[], bool],
) -> bool:
    """Return whether a run's `model/` folder (the copy) shows that --hf-model (the source) has changed.

    An earlier release's checkpoint stores only the quick part of the fingerprint, which covers each tensor's
    first row. So the rest of the weights are compared with the copy that the run made when it began.

    Args:
        index: The copy's opdv_tensors.json.
        copy_files: The copy's weight files.
        source_files: The weight files of --hf-model.
        source_fingerprint: The fingerprint of --hf-model.
        checksum: Returns a file's checksum, as the index stores it.
        copy_is_intact: Returns whether the copy's files are as they were written.
    """
    # A copy with a whole fingerprint, or with another quick part, needs no comparison of files.
    if index["fingerprint"] != quick_part(source_fingerprint):
        return index["fingerprint"] != source_fingerprint
    # The index's checksums describe the original files, even if a write through a hard link changed the copy.
    checksums = index["files"]
    if all(path.name in checksums and checksum(path) == checksums[path.name] for path in source_files):
        return False
    if not copy_is_intact():
        # A run with adapters needs its frozen weights, and they are now in neither the copy nor the source.
        return _UNTRAINED not in checksums
    copy_hashes = tensor_hashes(copy_files)
    source_hashes = tensor_hashes(source_files)
    return any(source_hashes.get(name) != value for name, value in copy_hashes.items())
