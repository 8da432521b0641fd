"""Writes a checkpoint's weights as safetensors files, named and shaped as the source model's were.

The "source" is the model that the run began with, of which the run keeps a copy in `model/`. A checkpoint
stores each trained tensor as a matrix under `<kind>/<name>`, where `kind` is "student", or "teacher" for the
student's moving average. Adapters are LoRA weights.
"""

import json
import math
import shutil
import warnings
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.models.experts.forms import StoredTensor
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.storage import EXPORT_SPLIT_KEY

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}


def write_weights(folder: Path, checkpoint: Checkpoint, kind: str, dtype: torch.dtype | None) -> None:
    """Write the whole model's weight files, with one file's tensors in memory at a time.

    Args:
        folder: Where to write. It already holds the model's config.json.
        checkpoint: Has what was trained. The other tensors come from its run's copy of the source.
        kind: "student" or "teacher".
        dtype: That of the floating-point tensors. None keeps each tensor's type in the source.
    """
    reader = _WeightReader(checkpoint, kind, dtype)
    weight_map = {name: entry["file"] for name, entry in reader.entries.items()}
    metadata = {"format": "pt"}
    if "data_path" in checkpoint.identity:  # an imported model has trained on nothing
        # The --split whose held-out rows these weights have not trained on, which `opdv eval` checks.
        metadata[EXPORT_SPLIT_KEY] = checkpoint.identity[EXPORT_SPLIT_KEY]

    total_bytes = 0
    for file, names in groupby(weight_map, key=lambda name: weight_map[name]):
        path = folder / Path(file).name
        tensors = reader.read_file(path.name, list(names))
        save_reproducibly(tensors, path, metadata)
        shutil.copymode(folder / "config.json", path)  # safetensors makes it private
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # before the next file's are read

    if set(weight_map.values()) != {"model.safetensors"}:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_reproducibly(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write a safetensors file whose bytes depend only on its content, so that checksums can be compared.

    The library writes the keys of `metadata` in a random order. The header is written again with them sorted.
    """
    save_file(tensors, path, metadata=metadata)
    with path.open("r+b") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header_start = file.tell()
        header = json.loads(file.read(header_bytes))
        header["__metadata__"] = dict(sorted(metadata.items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= header_bytes  # the same entries, without the padding
        file.seek(header_start)
        file.write(text.ljust(header_bytes))


def read_adapters(checkpoint: Checkpoint, kind: str) -> dict[str, Tensor]:
    """Return the student's or the teacher's adapter matrices of a LoRA checkpoint, by name, in float32."""
    prefix = f"{kind}/"
    tensors = {}
    for key, shape in _stored_shapes(checkpoint).items():
        if key.startswith(prefix):
            tensors[key] = torch.empty(shape)
    _load_into(tensors, checkpoint)
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


class _WeightReader:
    """Reads the tensors of an export, with the names and shapes that the source model's files have.

    Trained tensors come from the checkpoint, and the others from the run's `model/` folder.

    Attributes:
        entries: By tensor name, its `file`, `shape` and `dtype` in the source. A tied tensor also has
            `same_as`, and experts that the source stores in another form than we do have `part_of`.
            A tensor whose name in transformers' model is another has that as `parameter`.
    """

    def __init__(self, checkpoint: Checkpoint, kind: str, dtype: torch.dtype | None) -> None:
        """Read the lists of tensors of the checkpoint and of its run's `model/` folder, and any adapters.

        `kind` is "student" or "teacher". `dtype` is that of the results; None keeps the source's.
        """
        self._checkpoint = checkpoint
        self._kind = kind
        self._dtype = dtype
        self._copy_folder = checkpoint.path.parent / model_copy.FOLDER
        self.entries = model_copy.read_index(self._copy_folder)["tensors"]
        self._stored_shapes = _stored_shapes(checkpoint)
        self._lora = Lora(**checkpoint.lora) if checkpoint.lora else None
        self._adapters = read_adapters(checkpoint, kind) if self._lora else {}

    def read_file(self, file_name: str, names: list[str]) -> dict[str, Tensor]:
        """Return the tensors of these names, which the source holds in its file `file_name`."""
        experts = []
        trained = []
        frozen = []
        for name in names:
            if "part_of" in self.entries[name] and not self._lora:
                experts.append(name)
            elif self._key_of(name) in self._stored_shapes:
                trained.append(name)
            else:
                frozen.append(name)

        tensors = self._read_frozen(file_name, frozen)
        tensors |= self._read_trained(trained)
        tensors |= self._read_experts(experts)
        for name in names:
            if "same_as" in self.entries[name]:  # safetensors refuses tensors that share memory
                tensors[name] = tensors[name].clone()
        return tensors

    def _key_of(self, name: str) -> str:
        """Return the checkpoint's key for a tensor. A tied head has that of the embedding."""
        parameter = self.entries[name].get("same_as", self._parameter_of(name))
        return f"{self._kind}/{parameter}"

    def _parameter_of(self, name: str) -> str:
        """Return a tensor's name in transformers' model, by which checkpoints and adapters know it."""
        return self.entries[name].get("parameter", name)

    def _dtype_of(self, name: str) -> torch.dtype:
        """Return the dtype in which to export a tensor: the one that was asked for, or else the source's."""
        return self._dtype or _DTYPES[self.entries[name]["dtype"]]

    def _read_frozen(self, file_name: str, names: list[str]) -> dict[str, Tensor]:
        """Read tensors from the run's copy of the source, and merge any adapters into them."""
        # With adapters the copy has all of the source's files. Otherwise it has one, of the frozen tensors.
        path = self._copy_folder / (file_name if self._lora else model_copy.UNTRAINED)
        tensors = {}
        with safe_open(path, "pt") as file:
            for name in names:
                tensor = file.get_tensor(name)
                dtype = tensor.dtype
                if self._dtype and tensor.is_floating_point():
                    dtype = self._dtype
                if self._lora:
                    tensor = self._lora.merged(self._parameter_of(name), tensor, self._adapters)
                tensors[name] = tensor.to(dtype)
        return tensors

    def _read_trained(self, names: list[str]) -> dict[str, Tensor]:
        """Read tensors that the checkpoint holds as matrices, and give them their own shapes."""
        matrices: dict[str, Tensor] = {}
        tensors = {}
        for name in names:
            key = self._key_of(name)
            shape = self.entries[name]["shape"]
            if key not in matrices:
                matrices[key] = torch.empty(shape[0], math.prod(shape[1:]), dtype=self._dtype_of(name))
            tensors[name] = matrices[key].view(shape)
        _load_into(matrices, self._checkpoint)
        return tensors

    def _read_experts(self, names: list[str]) -> dict[str, Tensor]:
        """Read MoE experts' weights, with the names and layout that the source model's files have.

        The checkpoint stacks all of a layer's experts in one tensor. The source may hold that transposed, or
        as a tensor for each expert, so each of `names` is cut out of its stack.
        """
        pieces_by_stack: dict[str, list[StoredTensor]] = defaultdict(list)
        for name in names:
            entry = self.entries[name]
            piece = StoredTensor(name, tuple(entry["shape"]), **entry["part_of"])
            pieces_by_stack[f"{self._kind}/{piece.within}"].append(piece)

        tensors = {}
        for key, pieces in pieces_by_stack.items():  # one stack at a time: a file may need a little of each
            stack = torch.empty(self._stored_shapes[key], dtype=self._dtype_of(pieces[0].name))
            _load_into({key: stack}, self._checkpoint)
            input_width = pieces[0].shape[1]  # in either form
            stack = stack.view(len(stack), -1, input_width)  # [experts, outputs, inputs]
            for piece in pieces:
                tensors[piece.name] = piece.cut_from(stack).clone(memory_format=torch.contiguous_format)
        return tensors


def _stored_shapes(checkpoint: Checkpoint) -> dict[str, torch.Size]:
    """Return the shape of each matrix in the checkpoint, by its key `<kind>/<name>`."""
    metadata = dcp.FileSystemReader(checkpoint.path).read_metadata()
    shapes = {}
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            shapes[key] = entry.size
    return shapes


def _load_into(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """Fill these tensors, in place, with the checkpoint's of the same keys."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that there is only one process
        dcp.load(tensors, checkpoint_id=checkpoint.path, no_dist=True)
