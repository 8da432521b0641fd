"""What the layers remember while responses are drawn. Megatron hands it to them in place of a mask.

A prompt's keys and values are held once, and each response has only its own. A prompt's recurrent state is
held once until its responses start, as each then changes it in its own way.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.delta_net import forked_convolution, tail
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels.attention import merge, segment_attention
from megatron_opdv.models.kernels.delta_rule import delta_rule, delta_step
from megatron_opdv.models.kernels.flash_attention import attend_batch, attend_in_place
from megatron_opdv.models.kernels.segments import Segments, Spans

type Key = tuple[nn.Module, str]


class CacheSize(NamedTuple):
    """Bytes on a rank of the fullest stage."""

    token: float
    state: float  # of one sequence, in the recurrent layers

    @staticmethod
    def of(family: Family, layout: Layout) -> "CacheSize":
        text, width, ranks = family.text, 2 if layout.bf16 else 4, layout.tensor_model_parallel_size
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
        counts = [Counter(kinds[layer] for layer in stage) for stage in layout.stages(len(kinds))]
        token = (
            2
            * width
            * text.num_key_value_heads
            * text.head_dim
            * max(each["full_attention"] for each in counts)
        )
        if not family.recurrent_layers:
            return CacheSize(token / ranks, 0)
        values = text.linear_num_value_heads * text.linear_value_head_dim
        channels = values + 2 * text.linear_num_key_heads * text.linear_key_head_dim
        state = 4 * values * text.linear_key_head_dim + width * channels * (text.linear_conv_kernel_dim - 1)
        return CacheSize(token / ranks, state * max(each["linear_attention"] for each in counts) / ranks)

    def group(self, prompt: int, responses: int, capacity: int) -> float:
        return self.token * (prompt + responses * capacity) + self.state * responses


class Prefill(PackedSeqParams):
    """For passes over whole prompts. Rows after the prompts are padding."""

    def __init__(self) -> None:
        super().__init__(qkv_format="sbhd")
        self.kept: dict[Key, list[Tensor]] = defaultdict(list)

    def start(self, lengths: Sequence[int], device: torch.device) -> None:
        self._segments, self._rows = Segments(lengths, [], device), sum(lengths)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (each[: self._rows].clone(memory_format=torch.contiguous_format) for each in (k, v))
        self.kept[layer, "keys"].append(k)
        self.kept[layer, "values"].append(v)
        return _padded(segment_attention(q[: self._rows], k, v, self._segments), len(q))

    def convolve(self, layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
        prompts = x[: self._rows].split(self._segments.prompts.lengths)
        self.kept[layer, "tail"].append(torch.stack([tail(each, weight.shape[1] - 1) for each in prompts]))
        return _padded(forked_convolution(x[: self._rows], weight, self._segments), len(x))

    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        out, states = delta_rule(self._segments.prompts, None, *(each[: self._rows] for each in inputs))
        self.kept[layer, "state"].append(states)
        return _padded(out, len(inputs[0]))


class Decoding(PackedSeqParams):
    """For passes over one token of each response. Its rows are the prompts until `keep` forks them."""

    def __init__(self, prefill: Prefill, lengths: Sequence[int], device: torch.device) -> None:
        super().__init__(qkv_format="sbhd")
        joined = {key: torch.cat(prefill.kept.pop(key)) for key in list(prefill.kept)}
        self._shared = {key: joined.pop(key) for key in list(joined) if key[1] in ("keys", "values")}
        self._states = joined
        # [rows, capacity, key heads, size]
        self._own = {
            key: each.new_empty(len(lengths), 0, *each.shape[1:]) for key, each in self._shared.items()
        }
        self._prompts, self._device = dict(enumerate(lengths)), device
        self._prompt_of = list(self._prompts)  # each row's; they rise
        self.length = 0  # of each response so far

    def keep(self, rows: list[int], capacity: int) -> None:
        """Go on with these rows, with room for responses of this length. One tensor moves at a time."""
        index = torch.tensor(rows).to(self._device, non_blocking=True)
        self._prompt_of = [self._prompt_of[row] for row in rows]
        counts = Counter(self._prompt_of)
        for key in self._shared if len(counts) < len(self._prompts) else ():
            pieces = zip(self._prompts, self._shared[key].split([*self._prompts.values()]), strict=True)
            self._shared[key] = torch.cat([piece for prompt, piece in pieces if prompt in counts])
        self._prompts = {prompt: self._prompts[prompt] for prompt in counts}
        for key in self._states:
            self._states[key] = self._states[key].index_select(0, index)
        for key in self._own:
            past = self._own[key][:, : self.length].index_select(0, index)
            self._own[key] = past.new_empty(len(rows), capacity, *past.shape[2:])
            self._own[key][:, : self.length] = past
        self._keys, self._counts = Spans([*self._prompts.values()], self._device), [*counts.values()]
        self._queries: Spans | None = None

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, (heads, size) = len(self._prompt_of), k.shape[1:]
        keys, values = (self._own[layer, name][:, : self.length + 1] for name in ("keys", "values"))
        keys[:, -1], values[:, -1] = k[:rows], v[:rows]
        # Heads that share a key head count as several tokens, so that each key is read once.
        folded = q[:rows].reshape(rows, heads, -1, size)
        own, own_lse = attend_batch(folded, keys.transpose(1, 2), values.transpose(1, 2), False)
        self._queries = self._queries or Spans([n * folded.shape[2] for n in self._counts], self._device)
        prompts = self._shared[layer, "keys"], self._shared[layer, "values"]
        found = attend_in_place(
            folded.transpose(1, 2).flatten(0, 1), *prompts, self._queries, self._keys, False
        )
        shared, shared_lse = (each.unflatten(0, (rows, -1)).transpose(1, 2) for each in found)
        return _padded(merge(own, own_lse, shared, shared_lse).flatten(1, 2), len(q))

    def convolve(self, layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
        past = self._states[layer, "tail"]
        window = torch.cat([past, x[: len(past), None]], dim=1)
        past.copy_(window[:, 1:])
        return _padded((window.float() * weight.T).sum(1).to(x.dtype), len(x))

    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        state = self._states[layer, "state"]
        return _padded(delta_step(state, *(each[: len(state)] for each in inputs)), len(inputs[0]))


def _padded(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else functional.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))
