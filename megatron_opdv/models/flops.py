"""The arithmetic that a forward pass needs, and the most that a GPU can do: the two sides of MFU.

Only matrix products count, at two operations for each multiply-add. A backward pass costs two forward ones,
but one through a frozen weight. Recomputation and adapters count for nothing.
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
_PEAKS = {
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
    """Operations a second of one device, or None where that is not known."""
    if given := os.environ.get("OPDV_PEAK_TFLOPS"):
        if not given.replace(".", "", 1).isdecimal() or not float(given):
            raise UserError(f"OPDV_PEAK_TFLOPS must be a number above 0, not {given!r}.")
        return float(given) * 1e12
    if device.type != "cuda" or not bf16:
        return None
    name = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
    peak = next((each for card, each in _PEAKS.items() if f" {card} " in name), None)
    return None if peak is None or "Laptop" in name or "MIG" in name else peak * 1e12


class Flops:
    """Of the whole model, however it is spread over ranks."""

    def __init__(self, family: Family, frozen: bool = False) -> None:
        self._family, self.passes = family, 2 if frozen else 3  # through a weight, forward and backward
        self._weights: Counter[str] = Counter()
        for name, rule in family.rules(1).items():
            if len(rule.parts[0].shape) > 1 and "places" not in name:
                size = math.prod(rule.local_matrix(1))
                if family.experts and rule.is_expert:
                    size = size // family.experts.count * family.experts.chosen
                self._weights[name.partition(".")[0]] += size

    def encoder(self, images: Iterable[int], backward: bool = False) -> float:
        """Given each image's patches."""
        vision = self._family.vision
        pair = 4 * vision.hidden_size * vision.num_hidden_layers
        return sum(self._work(2 * self._weights["encoder"] * n, pair * n * n, backward) for n in images)

    def projector(self, visual_tokens: int) -> float:
        return 2 * self._weights["projector"] * visual_tokens

    def decoder(self, segments: Segments, backward: bool = False) -> float:
        text, recurrent = self._family.text, self._family.recurrent_layers
        pairs = sum(length * (length + 1) / 2 for length in segments.all.lengths)
        pairs += math.sumprod(segments.groups.lengths, segments.prompts.lengths)
        pair = 4 * text.num_attention_heads * text.head_dim * (text.num_hidden_layers - recurrent)
        mixing = pair * pairs
        if recurrent:  # a token reads the state twice, and writes it once
            state = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
            mixing += 6 * state * recurrent * segments.all.total
        return self._work(2 * self._weights["decoder"] * segments.all.total, mixing, backward)

    def _work(self, with_weights: float, without: float, backward: bool) -> float:
        return self.passes * with_weights + 3 * without if backward else with_weights + without

    def head(self, tokens: int) -> float:
        return 2 * self._family.text.vocab_size * self._family.text.hidden_size * tokens
