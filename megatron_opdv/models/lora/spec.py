"""A set of adapters, each W + (alpha / rank) * B @ A, and PEFT's folder format for them."""

import json
import math
import random
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_opdv.errors import UserError
from megatron_opdv.models.weight_map import Part, Shape
from megatron_opdv.storage import Record, parse_object

_CONFIG_FILE = "adapter_config.json"
_TENSORS_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."  # of each tensor's name in that file
# Settings of PEFT's that make an adapter more than its A's and B's.
_UNSUPPORTED_SETTINGS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "rank_pattern",
    "alpha_pattern",
    "arrow_config",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
# The values of `init_lora_weights` with which PEFT does not change the frozen weights as it loads.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Lora:
    """Describes a model's adapters. It holds no tensors."""

    rank: int
    alpha: float
    modules: tuple[str, ...]  # the whole Hugging Face names of the adapted modules
    seed: int = 0  # decides the initial A's
    init: Path | None = None  # a PEFT folder with the initial values, in place of random ones

    @property
    def scale(self) -> float:
        """The factor by which B @ A is multiplied."""
        return self.alpha / self.rank

    def as_json(self) -> Record:
        """Return what a checkpoint's manifest stores. `Lora(**record)` takes it back."""
        return {"rank": self.rank, "alpha": self.alpha, "modules": self.modules}

    def initial_value(self, part: Part) -> Tensor:
        """Return the whole A or B that `part` names, as it is before training.

        As in PEFT, B is zero and A uniform. A is drawn whole, so it is the same in every layout.
        """
        if self.init:
            with safe_open(self.init / _TENSORS_FILE, "pt") as file:
                return file.get_tensor(_PEFT_PREFIX + part.name)
        if ".lora_B." in part.name:
            return torch.zeros(part.shape)
        tensor_seed = random.Random(f"{self.seed}/{part.name}").getrandbits(62)
        uniform = torch.rand(part.shape, generator=torch.Generator().manual_seed(tensor_seed))
        _, inputs = part.shape
        return (2 * uniform - 1) / math.sqrt(inputs)

    def merged(self, name: str, weight: Tensor, adapters: Mapping[str, Tensor]) -> Tensor:
        """Return a weight with its adapter added, as a new float32 tensor; or `weight`, if it has none.

        Args:
            name: The weight's Hugging Face name.
            weight: [outputs, inputs].
            adapters: Every whole A and B, by the names of `pair_names`.
        """
        a_name, b_name = pair_names(name.removesuffix(".weight"))
        if a_name not in adapters:
            return weight
        a = adapters[a_name].float()
        b = adapters[b_name].float()
        return torch.addmm(weight.float(), b, a, alpha=self.scale)

    def write_peft(self, folder: Path, adapters: Mapping[str, Tensor], base_model: str) -> None:
        """Write adapters as PEFT saves them.

        Args:
            folder: Must exist.
            adapters: Every whole A and B, by the names of `pair_names`.
            base_model: The name or folder of the model that they adapt.
        """
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self.modules,
        }
        (folder / _CONFIG_FILE).write_text(json.dumps(config, indent=2))
        tensors = {_PEFT_PREFIX + name: tensor.cpu().contiguous() for name, tensor in adapters.items()}
        save_file(tensors, folder / _TENSORS_FILE, metadata={"format": "pt"})
        shutil.copymode(folder / _CONFIG_FILE, folder / _TENSORS_FILE)  # safetensors makes it private


def pair_names(module: str) -> tuple[str, str]:
    """Return the names of A and B, given the Hugging Face name of the module that they adapt."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def read_peft(folder: Path) -> tuple[Lora, dict[str, Shape]]:
    """Return the adapters that a PEFT folder holds, and the shapes of its tensors by name.

    Raises:
        UserError: If the folder is damaged, or holds anything but plain LoRA.
    """
    config, shapes = _read_config_and_shapes(folder)
    rank = config.get("r")
    alpha = config.get("lora_alpha")
    if config.get("peft_type") != "LORA" or type(rank) is not int or not isinstance(alpha, int | float):
        raise UserError(
            f"--lora-init: {folder / _CONFIG_FILE} describes no LoRA adapter. Save it again with PEFT."
        )
    if not (rank > 0 and 0 < alpha < math.inf):
        raise UserError(f"--lora-init: in {folder / _CONFIG_FILE}, r and lora_alpha must be above 0.")
    unsupported = _find_unsupported(config, shapes)
    if unsupported is not None:
        raise UserError(
            f"--lora-init: {folder} is no plain LoRA, as it has {unsupported}. "
            "Merge it into its model with PEFT, and give that as --hf-model."
        )

    if config.get("use_rslora"):  # whose scale is alpha / sqrt(rank)
        alpha *= math.sqrt(rank)
    modules = {name.rpartition(".lora_")[0] for name in shapes}
    return Lora(rank, alpha, tuple(sorted(modules)), init=folder), shapes


def _read_config_and_shapes(folder: Path) -> tuple[Record, dict[str, Shape]]:
    """Return a PEFT folder's config, and its tensors' shapes by their names without PEFT's prefix."""
    shapes = {}
    try:
        config = parse_object((folder / _CONFIG_FILE).read_bytes()) or {}
        with safe_open(folder / _TENSORS_FILE, "pt") as file:
            names = file.keys()
            for name in names:
                shapes[name.removeprefix(_PEFT_PREFIX)] = tuple(file.get_slice(name).get_shape())
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"--lora-init: {folder} must hold {_CONFIG_FILE} and {_TENSORS_FILE} ({error})."
        ) from None
    return config, shapes


def _find_unsupported(config: Record, shapes: dict[str, Shape]) -> str | None:
    """Return the first setting or tensor by which a PEFT folder is not plain LoRA, or None if it is."""
    for setting in _UNSUPPORTED_SETTINGS:
        if config.get(setting):
            return setting
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        return "init_lora_weights"
    for name in shapes:
        if not name.endswith((".lora_A.weight", ".lora_B.weight")):
            return name
    if not shapes:
        return "no tensors"
    return None
