"""A set of adapters, each W + (alpha / rank) * B @ A, and PEFT's folder format for them."""

import json
import math
import random
import re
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

_CONFIG, _TENSORS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# Settings of PEFT's that make an adapter more than its pairs, or that change the frozen weights as it loads.
_OTHER_KINDS = ["use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern", "arrow_config"]
_OTHER_KINDS += ["alora_invocation_tokens", "layer_replication", "target_parameters"]
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    modules: tuple[str, ...]  # whole Hugging Face names
    seed: int = 0
    init: Path | None = None  # a PEFT folder with the first values

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def as_json(self) -> Record:
        return {"rank": self.rank, "alpha": self.alpha, "modules": self.modules}

    def first_value(self, part: Part) -> Tensor:
        """As in PEFT, B is zero and A uniform. It is drawn whole, so it is the same in every layout."""
        if self.init:
            with safe_open(self.init / _TENSORS, "pt") as file:
                return file.get_tensor(_PREFIX + part.name)
        if ".lora_B." in part.name:
            return torch.zeros(part.shape)
        generator = torch.Generator().manual_seed(random.Random(f"{self.seed}/{part.name}").getrandbits(62))
        return (2 * torch.rand(part.shape, generator=generator) - 1) / math.sqrt(part.shape[1])

    def merged(self, name: str, weight: Tensor, adapters: Mapping[str, Tensor]) -> Tensor:
        """A new float32 tensor; or `weight` itself, if it has no adapter."""
        a, b = pair_names(name.removesuffix(".weight"))
        if a not in adapters:
            return weight
        return torch.addmm(weight.float(), adapters[b].float(), adapters[a].float(), alpha=self.scale)

    def write_peft(self, folder: Path, adapters: Mapping[str, Tensor], base_model: str) -> None:
        config = {"peft_type": "LORA", "base_model_name_or_path": base_model, "r": self.rank}
        config |= {
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": self.modules,
        }
        (folder / _CONFIG).write_text(json.dumps(config, indent=2))
        tensors = {_PREFIX + name: tensor.cpu().contiguous() for name, tensor in adapters.items()}
        save_file(tensors, folder / _TENSORS, metadata={"format": "pt"})
        (folder / _TENSORS).chmod((folder / _CONFIG).stat().st_mode)  # safetensors makes it private


def pair_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def read_peft(folder: Path) -> tuple[Lora, dict[str, Shape]]:
    """The adapters that a folder holds, and the shapes of its tensors."""
    try:
        config = parse_object((folder / _CONFIG).read_bytes()) or {}
        with safe_open(folder / _TENSORS, "pt") as file:
            names = file.keys()
            shapes = {name.removeprefix(_PREFIX): tuple(file.get_slice(name).get_shape()) for name in names}
    except (OSError, SafetensorError) as error:
        raise UserError(f"--lora-init: {folder} must hold {_CONFIG} and {_TENSORS} ({error}).") from None
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if config.get("peft_type") != "LORA" or type(rank) is not int or not isinstance(alpha, int | float):
        raise UserError(
            f"--lora-init: {folder / _CONFIG} describes no LoRA adapter. Save it again with PEFT."
        )
    if not (rank > 0 and 0 < alpha < math.inf):
        raise UserError(f"--lora-init: in {folder / _CONFIG}, r and lora_alpha must be above 0.")
    others = [key for key in _OTHER_KINDS if config.get(key)]
    others += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    others += [name for name in shapes if not re.search(r"\.lora_[AB]\.weight$", name)]
    if others or not shapes:
        raise UserError(
            f"--lora-init: {folder} is no plain LoRA, as it has {others[0] if others else 'no tensors'}. "
            "Merge it into its model with PEFT, and give that as --hf-model."
        )
    modules = tuple(sorted({name.rpartition(".lora_")[0] for name in shapes}))
    return Lora(
        rank, alpha * math.sqrt(rank) if config.get("use_rslora") else alpha, modules, init=folder
    ), shapes
