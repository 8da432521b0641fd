"""A run folder's `model/`: all that an export needs besides a checkpoint, so that the source may go away."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from megatron_opdv.checkpoint.folders import checksum
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.migrations.fingerprints import quick_part, upgrade_fingerprint
from megatron_opdv.models.experts.forms import stored_as
from megatron_opdv.models.fingerprint import tensor_hashes
from megatron_opdv.models.hub import HfModel, load_prompt_builder
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.weight_map import Part
from megatron_opdv.storage import MODEL_COPY, Record, flush

FOLDER = "model"
INDEX = "opdv_tensors.json"  # each source tensor's file, shape and type
UNTRAINED = "untrained.safetensors"  # the vision encoder, and tensors that we do not use, such as MTP's
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def keep_source(run: Path, source: HfModel, trainable: Trainable, fingerprint: str) -> None:
    """Make the run's copy of the source, or repair it.

    The source may be the copy itself, and the only one left. So files are replaced one at a time, and
    the folder is never emptied.

    Args:
        run: The run folder.
        source: The model that the run starts from.
        trainable: With adapters the copy has all the weights, and else those that never train.
        fingerprint: The source's.
    """
    folder = run / FOLDER
    whole = bool(trainable.lora)
    before = MODEL_COPY.read(folder / INDEX) if (folder / INDEX).exists() else {}
    weight_files = sorted(set(source.tensor_files.values()))
    same_model = upgrade_fingerprint(before.get("fingerprint"), fingerprint) == fingerprint
    if same_model and whole != _has_untrained(before):
        with suppress(UserError):  # a damaged copy is repaired, while the source is at hand
            verify(folder)
            _end_hard_links(folder, before)
            return
    names = copy_assets(source.folder, folder)
    tensors, frozen = _describe_tensors(source, trainable)
    if whole:
        for path in weight_files:
            _copy(path, folder / path.name)
            names.append(path.name)
    else:
        _write_untrained(folder, source, frozen)
        names.append(UNTRAINED)
    # What is left of another model, from a start that took no step, would be exported with this one.
    sources = [path.resolve() for path in weight_files]
    for path in folder.iterdir():
        is_left_over = path.name in before.get("files", {}) and path.name not in names
        if is_left_over and not same_model and path.resolve() not in sources:
            path.unlink()
    index = {
        "format_version": 2 if any("part_of" in entry for entry in tensors.values()) else 1,
        "fingerprint": fingerprint,
        "tensors": tensors,
        "files": {name: checksum(folder / name) for name in names},
    }
    MODEL_COPY.write(folder / INDEX, index)


def bytes_to_copy(run: Path, source: HfModel, trainable: Trainable) -> int:
    """Return the room that `keep_source` will take for the frozen weights of a run with adapters."""
    if not trainable.lora:
        return 0
    total = 0
    for path in set(source.tensor_files.values()):
        copy = run / FOLDER / path.name
        if not copy.exists() or copy.stat().st_nlink > 1:
            total += path.stat().st_size
    return total


def differs_from_copy(run: Path, source: HfModel, fingerprint: str) -> bool:
    """Whether a run's copy shows that `source` is not the model that the run began with.

    This stands in for the whole fingerprint, where a checkpoint has stored only its quick part.
    """
    folder = run / FOLDER
    if not (folder / INDEX).exists():
        return False
    index = MODEL_COPY.read(folder / INDEX)
    if index["fingerprint"] != quick_part(fingerprint):
        return index["fingerprint"] != fingerprint
    source_files = sorted(set(source.tensor_files.values()))
    kept_files = _weight_files(folder, index)
    checksums = index.get("files", {})
    # The checksums still hold after a write through a hard link has changed the copy.
    if all(path.name in checksums and checksum(path) == checksums[path.name] for path in source_files):
        return False
    try:
        verify(folder)
    except UserError:
        return not _has_untrained(index)  # the adapters' weights are then neither there nor in the source
    return not tensor_hashes(kept_files).items() <= tensor_hashes(source_files).items()


def _has_untrained(index: Record) -> bool:
    return UNTRAINED in index.get("files", [UNTRAINED])  # the first release listed no files


def _weight_files(folder: Path, index: Record) -> list[Path]:
    if _has_untrained(index):
        return [folder / UNTRAINED]
    return [folder / name for name in index["files"] if name.endswith(".safetensors")]


def _describe_tensors(source: HfModel, trainable: Trainable) -> tuple[Record, list[str]]:
    """Return the index's entry for each tensor, and the names of those that only adapters can change."""
    # The copy is the same whether or not the encoder trains, so that a new start can keep it.
    parts = (Part(name, shape) for name, shape in Trainable(trainable.family).tensors().items())
    always_trained = {piece.name: piece for part in parts for piece in stored_as(part, source.expert_form)}
    tensors: Record = {}
    frozen = []
    with source.reading() as tensor:
        for name, path in source.tensor_files.items():
            stored = tensor(name)
            tensors[name] = {"file": path.name, "shape": stored.get_shape(), "dtype": stored.get_dtype()}
            piece = always_trained.get(name)
            if source.tied and name == "lm_head.weight":
                tensors[name]["same_as"] = next(other for other in always_trained if "embed_tokens" in other)
            elif not piece:
                frozen.append(name)
            elif piece.transposed or piece.expert is not None:
                place = "within", "transposed", "expert", "row"
                tensors[name]["part_of"] = {key: getattr(piece, key) for key in place}
    return tensors, frozen


def _write_untrained(folder: Path, source: HfModel, names: list[str]) -> None:
    try:
        with source.reading() as tensor, _replacing(folder / UNTRAINED) as partial:
            save_file({name: tensor(name)[...] for name in names}, partial)
            shutil.copymode(folder / "config.json", partial)  # safetensors makes it private
    except SafetensorError as error:
        raise RunError(f"cannot write {folder / UNTRAINED}; is the disk full? ({error})") from None


def _end_hard_links(folder: Path, index: Record) -> None:
    """Earlier releases linked to the source's weights, so that writing over those changed the run."""
    for path in _weight_files(folder, index):
        _copy(path, path)


def _copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, in a file that no other name shares."""
    if source.resolve() == target.resolve() and target.stat().st_nlink == 1:
        return
    with _replacing(target) as partial:
        shutil.copyfile(source, partial)


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `target`. Nothing is written through a link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def verify(folder: Path) -> None:
    """Raise UserError, with the file's name, unless the copy is as it was written."""
    files = MODEL_COPY.read(folder / INDEX).get("files")
    for name, value in (files or {}).items():
        if not (folder / name).is_file() or checksum(folder / name) != value:
            raise _damaged(folder / name)
    if files is None:
        _verify_by_reading(folder)


def _verify_by_reading(folder: Path) -> None:
    """The first release kept no checksums."""
    for path in [folder / "config.json", folder / UNTRAINED, *folder.glob("*.json")]:
        try:
            json.loads(path.read_bytes()) if path.suffix == ".json" else safe_open(path, "pt")
        except (OSError, ValueError, SafetensorError):
            raise _damaged(path) from None
    try:
        prompts = load_prompt_builder(folder)
        whole = prompts.fingerprint and len(prompts.tokenizer) > 256  # with no vocabulary it still loads
    except Exception:  # a template or a tokenizer raises many types
        whole = False
    if not whole:
        raise _damaged(folder / "{chat_template,tokenizer,*processor_config}.*")


def _damaged(path: Path) -> UserError:
    if path.is_file() and path.stat().st_nlink > 1:
        return UserError(
            f"{path} has changed: it is a hard link to the source model's file, which was written over. "
            f"First delete {path}, as copying onto it would overwrite that file too. Then put the weights "
            "that the run began with in its place."
        )
    return UserError(
        f"{path} is missing or damaged. Restore it from a copy of the run, or from the source model."
    )


def copy_assets(source: Path, target: Path) -> list[str]:
    """Copy every file but the weights: configs, tokenizer, processor and licence. Return their names."""
    names = []
    for path in [*source.iterdir(), *source.glob("additional_chat_templates/*")]:
        if path.is_file() and not path.name.endswith((*_WEIGHT_SUFFIXES, INDEX, ".partial")):
            names.append(str(path.relative_to(source)))
            _copy(path, target / names[-1])
    return names
