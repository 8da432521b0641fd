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
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels.attention import segment_attention
from megatron_opdv.models.kernels.convolution import convolve_one_token, forked_convolution, last_tokens
from megatron_opdv.models.kernels.decode_attention import DecodeSpans, KeysAndValues, decode_attention
from megatron_opdv.models.kernels.delta_rule import delta_rule, delta_step
from megatron_opdv.models.kernels.segments import Segments

type Key = tuple[nn.Module, str]  # a layer, and "keys", "values", "history" or "state"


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


class PrefillContext(PackedSeqParams):
    """For passes over whole prompts. Rows after the prompts are padding."""

    def __init__(self) -> None:
        super().__init__(qkv_format="sbhd")
        self.kept: dict[Key, list[Tensor]] = defaultdict(list)  # a tensor from each pass

    def start_pass(self, prompt_lengths: Sequence[int], device: torch.device) -> None:
        self._segments = Segments(prompt_lengths, [], device)
        self._tokens = sum(prompt_lengths)

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k = k[: self._tokens]
        v = v[: self._tokens]
        self.kept[layer, "keys"].append(k)
        self.kept[layer, "values"].append(v)
        return _padded(segment_attention(q[: self._tokens], k, v, self._segments), len(q))

    def convolve(self, layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
        prompts = x[: self._tokens].split(self._segments.prompts.lengths)
        histories = [last_tokens(prompt, weight.shape[1] - 1) for prompt in prompts]
        self.kept[layer, "history"].append(torch.stack(histories))
        return _padded(forked_convolution(x[: self._tokens], weight, self._segments), len(x))

    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        out, states = delta_rule(self._segments.prompts, None, *(tensor[: self._tokens] for tensor in inputs))
        self.kept[layer, "state"].append(states)
        return _padded(out, len(inputs[0]))


class DecodeContext(PackedSeqParams):
    """For passes over one token of each response. Its rows are the prompts until `keep` forks them.

    Between two calls of `keep`, a pass changes only the contents of its tensors.
    """

    def __init__(
        self, prefill: PrefillContext, prompt_lengths: Sequence[int], group_size: int, device: torch.device
    ) -> None:
        super().__init__(qkv_format="sbhd")
        self._group_size = group_size
        self._device = device
        self._prompt_lengths = dict(enumerate(prompt_lengths))  # of the prompts that still have a row
        self._prompt_of_row = list(self._prompt_lengths)  # ascending
        self.capacity = 0  # tokens that each response has room for

        self._of_prompts: dict[Key, Tensor] = {}  # [tokens of all prompts, key heads, size]
        self._of_responses: dict[Key, Tensor] = {}  # [rows, capacity, key heads, size]
        self._recurrent: dict[Key, Tensor] = {}  # [rows, ...]
        for key in list(prefill.kept):
            joined = torch.cat(prefill.kept.pop(key))
            if key[1] in ("keys", "values"):
                self._of_prompts[key] = joined
                self._of_responses[key] = joined.new_empty(len(prompt_lengths), 0, *joined.shape[1:])
            else:
                self._recurrent[key] = joined

    def keep(self, rows: list[int], length: int, capacity: int) -> None:
        """Go on with these rows, which may repeat. Each holds `length` tokens, and gets room for `capacity`.

        One tensor moves at a time, so that the cache is never held twice.
        """
        self._prompt_of_row = [self._prompt_of_row[row] for row in rows]
        response_counts = Counter(self._prompt_of_row)
        if len(response_counts) < len(self._prompt_lengths):
            self._keep_prompts(list(response_counts))

        index = torch.tensor(rows).to(self._device, non_blocking=True)
        for key in self._recurrent:
            self._recurrent[key] = self._recurrent[key].index_select(0, index)
        for key in self._of_responses:
            used = self._of_responses[key][:, :length].index_select(0, index)
            allocate = used.new_empty if used.is_cpu else used.new_zeros  # a GPU may read the unused part
            self._of_responses[key] = allocate(len(rows), capacity, *used.shape[2:])
            self._of_responses[key][:, :length] = used

        self.capacity = capacity
        self._newest = torch.full((1,), length - 1, device=self._device)  # the last token's index
        self._lengths = torch.full((len(rows),), length, dtype=torch.int32, device=self._device)
        self._spans = DecodeSpans(
            list(self._prompt_lengths.values()),
            list(response_counts.values()),
            capacity,
            self._group_size,
            self._device,
        )

    def advance(self) -> None:
        """Call before each pass."""
        self._newest += 1
        self._lengths += 1

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = len(self._prompt_of_row)
        prompts = KeysAndValues(self._of_prompts[layer, "keys"], self._of_prompts[layer, "values"])
        responses = KeysAndValues(self._of_responses[layer, "keys"], self._of_responses[layer, "values"])
        responses.keys.index_copy_(1, self._newest, k[:rows, None])
        responses.values.index_copy_(1, self._newest, v[:rows, None])
        return _padded(decode_attention(q[:rows], prompts, responses, self._lengths, self._spans), len(q))

    def convolve(self, layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
        history = self._recurrent[layer, "history"]
        out, next_history = convolve_one_token(x[: len(history)], history, weight=weight)
        history.copy_(next_history)
        return _padded(out, len(x))

    def delta_rule(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        state = self._recurrent[layer, "state"]
        return _padded(delta_step(state, *(tensor[: len(state)] for tensor in inputs)), len(inputs[0]))

    def _keep_prompts(self, prompts: list[int]) -> None:
        lengths = list(self._prompt_lengths.values())
        for key in self._of_prompts:
            pieces = dict(zip(self._prompt_lengths, self._of_prompts[key].split(lengths), strict=True))
            self._of_prompts[key] = torch.cat([pieces[prompt] for prompt in prompts])
        self._prompt_lengths = {prompt: self._prompt_lengths[prompt] for prompt in prompts}


def _padded(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else functional.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))
