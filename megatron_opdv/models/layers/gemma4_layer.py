"""Gemma 4's transformer layer, and the inputs that the smaller models give each layer.

Beside the hidden states, a layer hands the next one tensor, [this rank's tokens, 1, width]. Its columns are
the inputs of the layers still to come, and then each set of shared keys and values made so far. So
recomputation and the pipeline carry those, and their gradients, as they carry the hidden states.

The code calls that tensor `carried`. A layer's "input" is its per-layer embedding of each token.
"""

import copy
import math
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_opdv.models.layers.activations import tanh_gelu
from megatron_opdv.models.layers.block import Layer
from megatron_opdv.models.layers.context import AttentionContext
from megatron_opdv.models.layers.gemma4_attention import is_recomputed_alone


class Gemma4Layer(Layer):
    """Attention, an MLP, a gated input of the layer's own if it has one, and a constant factor.

    Args:
        config: Megatron's config of the whole model.
        mlp_width: That of this layer, which may differ from the config's.
        input_width: The elements of a token's input for one layer, or 0 in a model that has none.
        shared_columns: For a layer that reuses keys and values: where they are in the tensor that it gets.
        norm_class: Builds a norm.
    """

    def __init__(
        self,
        config: TransformerConfig,
        *,
        mlp_width: int,
        input_width: int,
        shared_columns: slice | None,
        norm_class: type,
        **options: Any,
    ) -> None:
        config = copy.copy(config)
        config.ffn_hidden_size = mlp_width
        super().__init__(config=config, **options)
        self._input_width = input_width
        self._shared_columns = shared_columns
        self._recomputes_mlp = is_recomputed_alone("mlp", config)
        self.scalar = nn.Parameter(torch.empty(1, dtype=config.params_dtype), requires_grad=False)
        if input_width:
            self.input_gate = _replicated_linear(config.hidden_size, input_width, config)
            self.input_projection = _replicated_linear(input_width, config.hidden_size, config)
            self.post_input_norm = norm_class(config, config.hidden_size, config.layernorm_epsilon)

    def transform(
        self, hidden: Tensor, carried: Tensor | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Run the layer on `hidden`, [tokens, 1, hidden]. Return its output, and the next layer's `carried`.

        `carried` holds the per-layer embeddings still to be used, then the shared keys and values. This
        layer takes off its own embedding, and appends its keys and values if later layers reuse them.
        """
        hidden, new_columns = self._attend(
            hidden, carried, kwargs["rotary_pos_emb"], kwargs["packed_seq_params"]
        )
        hidden = hidden + self.post_mlp_layernorm(self._feed_forward(self.pre_mlp_layernorm(hidden)))

        if self._input_width:
            assert carried is not None
            gated = tanh_gelu(self.input_gate(hidden)) * carried[..., : self._input_width]
            hidden = hidden + self.post_input_norm(self.input_projection(gated))
            carried = carried[..., self._input_width :]
        if new_columns is not None:
            carried = new_columns if carried is None else torch.cat([carried, new_columns], dim=-1)

        is_last = self.layer_number == self.config.num_layers
        return hidden * self.scalar, None if is_last else carried

    def _attend(
        self, hidden: Tensor, carried: Tensor | None, rotation: Tensor, context: AttentionContext
    ) -> tuple[Tensor, Tensor | None]:
        """Return `hidden` with attention's output added, and any keys and values that later layers reuse.

        Those hold every token of this rank's heads, only reshaped to have as many rows as `hidden`.
        """
        shared = None
        if self._shared_columns is not None:
            assert carried is not None
            shared = carried[..., self._shared_columns]
        output, keys_and_values = self.self_attention(self.input_layernorm(hidden), rotation, context, shared)
        hidden = hidden + self.post_self_attn_layernorm(output)

        kind = self.self_attention.kind
        if kind.key_source is None or kind.reuses_keys:
            return hidden, None
        return hidden, torch.stack(keys_and_values).view(len(hidden), 1, -1)

    def _feed_forward(self, normed: Tensor) -> Tensor:
        """Run the MLP on [tokens, 1, hidden], with recomputation if --recompute-modules names it."""
        if self._recomputes_mlp and self.training:
            distribute_saved_activations = False
            output, _bias = tensor_parallel.checkpoint(self.mlp, distribute_saved_activations, normed)
        else:
            output, _bias = self.mlp(normed)
        return output


class PerLayerInputs(nn.Module):
    """Gives each token an input for every layer: a row of a second embedding, plus a projection of the first.

    Args:
        config: Megatron's config of the language model.
        hf_config: The model's Hugging Face config.
        padded_vocab_size: The rows of the table, over all tensor ranks.
        norm_class: Builds a norm.
    """

    def __init__(
        self, config: TransformerConfig, hf_config: Any, padded_vocab_size: int, norm_class: type
    ) -> None:
        super().__init__()
        self._width = hf_config.text_config.hidden_size_per_layer_input
        self._pad_token_id = hf_config.text_config.pad_token_id
        self._image_token_id = hf_config.image_token_id
        self._sequence_parallel = config.sequence_parallel
        all_layers = config.num_layers * self._width
        self.embedding = tensor_parallel.VocabParallelEmbedding(
            padded_vocab_size, all_layers, init_method=None, config=config
        )
        self.projection = _replicated_linear(config.hidden_size, all_layers, config)
        self.norm = norm_class(config, self._width, config.layernorm_epsilon)

    def forward(self, token_ids: Tensor, hidden: Tensor) -> Tensor:
        """Return [this rank's tokens, 1, layers * width].

        Args:
            token_ids: [tokens].
            hidden: The first layer's input, [this rank's tokens, 1, hidden].
        """
        # As in transformers, an image's tokens look up the padding token's row, which gets no gradient.
        token_ids = token_ids.masked_fill(token_ids == self._image_token_id, self._pad_token_id)
        looked_up = self.embedding(token_ids)
        is_padding = token_ids == self._pad_token_id
        looked_up = torch.where(is_padding[:, None], looked_up.detach(), looked_up)
        if self._sequence_parallel:
            looked_up = tensor_parallel.scatter_to_sequence_parallel_region(looked_up)

        projected = self.projection(hidden) / math.sqrt(hidden.shape[-1])
        normed = self.norm(projected.view(-1, self._width)).view_as(projected)
        return normed.add(looked_up[:, None], alpha=math.sqrt(self._width)) / math.sqrt(2)


def _replicated_linear(inputs: int, outputs: int, config: TransformerConfig) -> nn.Linear:
    """Return a layer that every tensor rank holds whole. With sequence parallelism, gradients are summed."""
    linear = nn.Linear(inputs, outputs, bias=False, dtype=config.params_dtype)
    vars(linear)["sequence_parallel"] = config.sequence_parallel  # which an adapter reads
    vars(linear.weight)["sequence_parallel"] = config.sequence_parallel
    return linear
