"""A run folder's `model/`: all that an export needs besides a checkpoint, so that the source may go away.

The "source" is the --hf-model that the run began with, and the "copy" is this folder. Its "index"
(opdv_tensors.json) describes the source's tensors and lists the copy's checksums. A fingerprint is a hash of
a model's config and weights. Adapters are LoRA weights.
"""

import shutil
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from megatron_opdv.checkpoint.folders import checksum
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.migrations import model_copy as migrations
from megatron_opdv.migrations.fingerprints import upgrade_fingerprint
from megatron_opdv.models.experts.forms import stored_as
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.weight_map import Part
from megatron_opdv.storage import MODEL_COPY, Record, copy_whole, replacing

FOLDER = "model"
INDEX = "opdv_tensors.json"
UNTRAINED = "untrained.safetensors"  # the vision encoder, and tensors that we do not use, such as MTP's
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def read_index(folder: Path) -> Record:
    """Return the index of a run's `model/` folder, which is its copy of the source model.

    It holds the source's `fingerprint`; the file, shape and type of each of the source's `tensors`; and the
    checksum of each of the copy's `files`.
    """
    return migrations.upgrade_index(MODEL_COPY.read(folder / INDEX))


def write_copy(run: Path, source: HfModel, trainable: Trainable, fingerprint: str) -> None:
    """Make or repair the run's `model/` folder: its own copy of the source model's configs and weights.

    The source may be the copy itself, and the only one left. So files are replaced one at a time, and
    the folder is never emptied.

    An intact copy of the same model is kept; only its hard links to the source are replaced by real files.

    Args:
        run: The run folder.
        source: The model that the run starts from.
        trainable: What trains. With adapters the copy has all the weights, and else those that never train.
        fingerprint: The source's fingerprint.
    """
    folder = run / FOLDER
    needs_all_weights = bool(trainable.lora)
    other_models_files: Collection[str] = ()
    if (folder / INDEX).exists():
        old_index = read_index(folder)
        has_all_weights = UNTRAINED not in old_index["files"]
        if upgrade_fingerprint(old_index.get("fingerprint"), fingerprint) != fingerprint:
            other_models_files = old_index["files"]  # left by an earlier launch with another model
        elif has_all_weights == needs_all_weights and _is_intact(folder):
            migrations.end_hard_links(_weight_files(folder, old_index))
            return

    source_files = _source_files(source)
    tensors, frozen = _describe_tensors(source, trainable)
    names = copy_assets(source.folder, folder)
    if needs_all_weights:
        for path in source_files:
            copy_whole(path, folder / path.name)
            names.append(path.name)
    else:
        _write_untrained(folder, source, frozen)
        names.append(UNTRAINED)
    # What is left of another model would be exported with this one.
    _remove_files(folder, set(other_models_files) - set(names), source_files)

    index = {
        "format_version": _lowest_version(tensors),
        "fingerprint": fingerprint,
        "tensors": tensors,
        "files": {name: checksum(folder / name) for name in names},
    }
    MODEL_COPY.write(folder / INDEX, index)


def bytes_to_copy(run: Path, source: HfModel, trainable: Trainable) -> int:
    """Return the disk space that `write_copy` will take for the frozen weights of a run with adapters."""
    if not trainable.lora:
        return 0
    total = 0
    for path in _source_files(source):
        copy = run / FOLDER / path.name
        # A hard link, as an earlier release made, is replaced by a real copy.
        if not copy.exists() or copy.stat().st_nlink > 1:
            total += path.stat().st_size
    return total


def differs_from_copy(run: Path, source: HfModel, fingerprint: str) -> bool:
    """Return whether a run's `model/` folder shows that `source` is not the model that it began with.

    It is for a checkpoint of an earlier release, whose fingerprint covers only a part of the weights.
    `fingerprint` is the source's. A run with no copy gives False.
    """
    folder = run / FOLDER
    if not (folder / INDEX).exists():
        return False
    index = read_index(folder)
    return migrations.copy_shows_other_weights(
        index,
        _weight_files(folder, index),
        _source_files(source),
        fingerprint,
        checksum=checksum,
        copy_is_intact=lambda: _is_intact(folder),
    )


def verify(folder: Path) -> None:
    """Raise UserError, with the file's name, unless a run's `model/` folder is as it was written."""
    index = read_index(folder)
    if unreadable := migrations.find_unreadable_file(folder, index):
        raise _damaged(unreadable)
    for name, expected in index["files"].items():
        path = folder / name
        if not path.is_file():
            raise _damaged(path)
        if expected is not None and checksum(path) != expected:
            raise _damaged(path)


def copy_assets(source: Path, target: Path) -> list[str]:
    """Copy a model's files but its weights: configs, tokenizer, processor and licence. Return their names."""
    skipped_endings = (*_WEIGHT_SUFFIXES, INDEX, ".partial")
    names = []
    for path in [*source.iterdir(), *source.glob("additional_chat_templates/*")]:
        if path.is_file() and not path.name.endswith(skipped_endings):
            name = str(path.relative_to(source))
            copy_whole(path, target / name)
            names.append(name)
    return names


def _lowest_version(tensors: Record) -> int:
    """Return the earliest version of the copy's format that can describe these tensors.

    Writing that version lets as many earlier releases as possible read it. An entry's `parameter` (a tensor
    that transformers renames) came with version 3, and `part_of` (a piece of stacked MoE experts) with 2.
    """
    if any("parameter" in entry for entry in tensors.values()):
        return 3
    if any("part_of" in entry for entry in tensors.values()):
        return 2
    return 1


def _is_intact(folder: Path) -> bool:
    """Whether every file of a run's `model/` folder is as it was written."""
    try:
        verify(folder)
    except UserError:
        return False
    return True


def _damaged(path: Path) -> UserError:
    """Return the error for a missing or changed file of a run's `model/` folder."""
    message = f"{path} is missing or damaged. Restore it from a copy of the run, or from the source model."
    return UserError(migrations.explain_hard_link(path) or message)


def _source_files(source: HfModel) -> list[Path]:
    """Return the source model's weight files, each once."""
    return sorted(set(source.tensor_files.values()))


def _weight_files(folder: Path, index: Record) -> list[Path]:
    """Return the weight files of the copy in `folder`, as its `index` lists them."""
    return [folder / name for name in index["files"] if name.endswith(".safetensors")]


def _remove_files(folder: Path, names: Collection[str], source_files: list[Path]) -> None:
    """Delete the folder's files of these names, except any that is one of the source's own."""
    protected = [path.resolve() for path in source_files]
    for path in folder.iterdir():
        if path.name in names and path.resolve() not in protected:
            path.unlink()


def _describe_tensors(source: HfModel, trainable: Trainable) -> tuple[Record, list[str]]:
    """Return the index's entry for each of the source's tensors, and the names of the frozen tensors.

    Frozen here means that only adapters or a trained vision encoder can change the tensor. So the copy is
    the same whether or not the encoder trains, and a new start can keep it.

    An entry has the tensor's `file`, `shape` and `dtype`. It also has `parameter` if transformers' model has
    another name for it, `same_as` if it is an output head tied to the embedding, and `part_of` if it is a
    piece of MoE experts that checkpoints store as one stacked tensor.
    """
    # What a run with no adapters and a frozen encoder trains, cut into tensors as the source's files are.
    always_trained = {}
    for name, shape in Trainable(trainable.family).tensors().items():
        for piece in stored_as(Part(name, shape), source.expert_form):
            always_trained[piece.name] = piece

    entries = {}
    frozen = []
    with source.reading() as open_tensor:
        for name, stored_name in source.stored_names.items():
            path = source.tensor_files[stored_name]
            tensor = open_tensor(name)
            entry = {"file": path.name, "shape": tensor.get_shape(), "dtype": tensor.get_dtype()}
            entries[stored_name] = entry
            if stored_name != name:
                entry["parameter"] = name
            if source.tied and name == trainable.family.hf_head:
                entry["same_as"] = next(other for other in always_trained if "embed_tokens" in other)
                continue
            if name not in always_trained:
                frozen.append(name)
                continue
            piece = always_trained[name]
            if piece.transposed or piece.expert is not None:
                entry["part_of"] = {
                    "within": piece.within,
                    "transposed": piece.transposed,
                    "expert": piece.expert,
                    "row": piece.row,
                }
    return entries, frozen


def _write_untrained(folder: Path, source: HfModel, names: list[str]) -> None:
    """Copy the source's tensors of these names into one file, under the names that its files have."""
    target = folder / UNTRAINED
    try:
        with source.reading() as open_tensor, replacing(target) as partial:
            tensors = {source.stored_names[name]: open_tensor(name)[...] for name in names}
            save_file(tensors, partial)
            shutil.copymode(folder / "config.json", partial)  # safetensors makes it private
    except SafetensorError as error:
        raise RunError(f"cannot write {target}; is the disk full? ({error})") from None
