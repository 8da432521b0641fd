"""A run folder's `model/`: all that an export needs besides a checkpoint, so that the source may go away."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from megatron_opdv.checkpoint.folders import checksum
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.models.experts.forms import stored_as
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.weight_map import Part
from megatron_opdv.storage import MODEL_COPY, flush

FOLDER = "model"
INDEX = "opdv_tensors.json"  # each source tensor's file, shape and type
UNTRAINED = "untrained.safetensors"  # the vision encoder, and tensors that we do not use, such as MTP's
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")


def keep_source(run: Path, source: HfModel, trainable: Trainable) -> None:
    """A run with adapters needs all the weights, which it links to if it can."""
    folder, whole = run / FOLDER, bool(trainable.lora)
    # The copy is the same whether or not the encoder trains, so that a new start can keep it.
    parts = (Part(*each) for each in Trainable(trainable.family).tensors().items())
    always_trained = {each.name: each for part in parts for each in stored_as(part, source.expert_form)}
    kept = (folder / INDEX).exists() and MODEL_COPY.read(folder / INDEX)["fingerprint"] == source.fingerprint
    if kept and whole != (folder / UNTRAINED).exists():
        with suppress(UserError):  # a damaged copy is made again, while the source is at hand
            return verify(folder)
    shutil.rmtree(folder, ignore_errors=True)
    copy_assets(source.folder, folder)
    tensors, untrained = {}, {}
    for path in sorted(set(source.tensor_files.values())):
        if whole:
            _link_or_copy(path.resolve(), folder / path.name)
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                stored = file.get_slice(name)
                tensors[name] = {"file": path.name, "shape": stored.get_shape(), "dtype": stored.get_dtype()}
                if source.tied and name == "lm_head.weight":
                    tensors[name]["same_as"] = next(each for each in always_trained if "embed_tokens" in each)
                elif (own := always_trained.get(name)) and (own.transposed or own.expert is not None):
                    place = "within", "transposed", "expert", "row"
                    tensors[name]["part_of"] = {key: getattr(own, key) for key in place}
                elif not whole and not own:
                    untrained[name] = file.get_tensor(name)
    try:
        if not whole:
            save_file(untrained, folder / UNTRAINED)
            shutil.copymode(folder / "config.json", folder / UNTRAINED)  # safetensors makes it private
    except SafetensorError as error:
        raise RunError(f"cannot write {folder / UNTRAINED}; is the disk full? ({error})") from None
    for path in folder.rglob("*"):
        flush(path)
    files = {str(path.relative_to(folder)): checksum(path) for path in folder.rglob("*") if path.is_file()}
    version = 2 if any("part_of" in entry for entry in tensors.values()) else 1
    index = {"format_version": version, "fingerprint": source.fingerprint, "tensors": tensors, "files": files}
    MODEL_COPY.write(folder / INDEX, index)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or another user's file
        shutil.copyfile(source, target)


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
        prompts = PromptBuilder(folder)
        whole = prompts.fingerprint and len(prompts.tokenizer) > 256  # with no vocabulary it still loads
    except Exception:  # a template or a tokenizer raises many types
        whole = False
    if not whole:
        raise _damaged(folder / "{chat_template,tokenizer,*processor_config}.*")


def _damaged(path: Path) -> UserError:
    return UserError(
        f"{path} is missing or damaged. Restore it from a copy of the run, or from the source model."
    )


def copy_assets(source: Path, target: Path) -> None:
    """Copy configs, tokenizer, processor, chat templates and licence: every file but the weights."""
    for path in [*source.iterdir(), *source.glob("additional_chat_templates/*")]:
        if path.is_file() and not path.name.endswith((*_WEIGHT_SUFFIXES, INDEX)):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
