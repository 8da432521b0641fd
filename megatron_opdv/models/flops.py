"""The arithmetic that a forward pass needs, and the most that a GPU can do: the two sides of MFU.

Only matrix products count, at two operations for each multiply-add. A backward pass costs two forward ones,
but only one through a frozen weight, which needs no gradient. Recomputation and adapters are not counted.
A "pack" is a micro-batch of prompts and responses, whose lengths `Segments` gives.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable

import torch

from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels.segments import Segments

# Dense bf16 TFLOP/s with float32 sums, from NVIDIA's data sheets. The first name that fits counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(device: torch.device, bf16: bool) -> float | None:
    """Return the most operations a second of one device, or None where that is not known.

    Raises:
        UserError: If OPDV_PEAK_TFLOPS, which overrides our table, is no positive number.
    """
    override = os.environ.get("OPDV_PEAK_TFLOPS")
    if override:
        is_number = override.replace(".", "", 1).isdecimal()
        if not is_number or float(override) == 0:
            raise UserError(f"OPDV_PEAK_TFLOPS must be a number above 0, not {override!r}.")
        return float(override) * 1e12
    if device.type != "cuda" or not bf16:
        return None

    name = torch.cuda.get_device_name(device).replace("-", " ")
    if "Laptop" in name or "MIG" in name:
        return None
    for card, tflops in _PEAK_TFLOPS.items():
        if f" {card} " in f" {name} ":  # whole words only
            return tflops * 1e12
    return None


class Flops:
    """Counts the FLOPs of the whole model, however it is spread over ranks.

    Args:
        family: Describes the model.
        frozen: Whether its weights get no gradients, as under adapters.

    Attributes:
        passes: The cost of a forward and a backward pass through a weight, in forward passes.
    """

    def __init__(self, family: Family, frozen: bool = False) -> None:
        self._family = family
        self.passes = 2 if frozen else 3
        self._weights = _count_active_weights(family)
        self._layer_counts = Counter(family.layers)

    def encoder(self, images: Iterable[int], backward: bool = False) -> float:
        """Return the encoder's FLOPs, given each image's patches. `backward` adds the backward pass."""
        vision = self._family.vision
        # Attention makes two products for each pair of patches: the score, and the weighted value.
        flops_per_pair = 4 * vision.hidden_size
        total = 0.0
        for patches in images:
            weight_flops = 2 * self._weights["encoder"] * patches
            attention_flops = flops_per_pair * self._family.encoder_attention_pairs(patches)
            total += self._total(weight_flops, attention_flops, backward)
        return total

    def projector(self, visual_tokens: int) -> float:
        """Return the FLOPs of the projector's forward pass."""
        return 2 * self._weights["projector"] * visual_tokens

    def decoder(self, segments: Segments, backward: bool = False) -> float:
        """Return the language layers' FLOPs for a pack. `backward` adds the backward pass."""
        weights = self._weights["decoder"] + self._weights["layer_inputs"]
        weight_flops = 2 * weights * segments.all.total
        attention_flops = sum(count * kind.flops(segments) for kind, count in self._layer_counts.items())
        return self._total(weight_flops, attention_flops, backward)

    def head(self, tokens: int) -> float:
        """Return the FLOPs of making the logits of `tokens` tokens."""
        text = self._family.text
        return 2 * text.vocab_size * text.hidden_size * tokens

    def _total(self, weight_flops: float, attention_flops: float, backward: bool) -> float:
        """Add up a forward pass's products with weights and among activations, and any backward pass."""
        if not backward:
            return weight_flops + attention_flops
        return self.passes * weight_flops + 3 * attention_flops  # attention's backward is always twice


def _count_active_weights(family: Family) -> Counter[str]:
    """Count the weights by which one token is multiplied, by the first word of their rules' names.

    That word is the component, such as "encoder", "projector" or "decoder". Vectors and lookup tables are
    left out, and of a layer's experts only as many count as one token takes.
    """
    counts: Counter[str] = Counter()
    for name, rule in family.rules(ranks=1).items():
        is_vector = len(rule.parts[0].shape) <= 1
        if is_vector or rule.role == "lookup":
            continue
        size = math.prod(rule.local_matrix(ranks=1))
        if family.experts and rule.is_expert:
            size = size // family.experts.count * family.experts.chosen
        component, _, _ = name.partition(".")
        counts[component] += size
    return counts
