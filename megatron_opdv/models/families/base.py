"""What a model family defines, with the parts that all their language models share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import Prompt
from megatron_opdv.errors import UserError
from megatron_opdv.models.experts.sizes import ExpertSizes
from megatron_opdv.models.hub import FAMILIES
from megatron_opdv.models.layers import LayerClasses, attention_spec
from megatron_opdv.models.weight_map import Part, Rule, column_linear, gated_mlp, norm, row_linear

HEAD = "output_layer.weight"
EMBEDDING = "embedding.weight"


class Family(ABC):
    text_prefix: ClassVar[str]  # of the language model's tensors
    options: ClassVar[dict[str, Any]] = {}  # for Megatron's TransformerConfig
    deepstack_levels = 0
    merged_width: int  # the width of a visual token in the encoder's output

    def __init__(self, config: Any) -> None:
        self.config, self.text, self.vision = config, config.text_config, config.vision_config
        self.experts = ExpertSizes.of(self.text)
        supported: list[tuple[str, Any, list[Any]]] = [
            ("rope_type", self.text.rope_parameters["rope_type"], ["default"]),
            ("hidden_act", self.text.hidden_act, ["silu"]),
            ("vision hidden_act", self.vision.hidden_act, ["gelu", "gelu_pytorch_tanh"]),
            ("attention_bias", self.text.attention_bias, [False]),
            ("mlp_bias", getattr(self.text, "mlp_bias", False), [False]),
            (
                "text model_type",
                self.text.model_type,
                ["llama", *(f"{name}_text" for name in FAMILIES if "qwen" in name)],
            ),
        ]
        for setting, value, known in supported:
            if value not in known:
                raise UserError(
                    f"--hf-model: its config has {setting} {value!r}; only {known} can be trained."
                )

    @abstractmethod
    def encoder(self, layout: Layout) -> nn.Module:
        """Maps prepared pixels and a Context to [levels, this rank's stretch of the visual tokens, width]."""

    @abstractmethod
    def projector(self, layout: Layout) -> nn.Module:
        """Maps the encoder's output to [levels, visual tokens, hidden]; later levels are DeepStack's."""

    @abstractmethod
    def vision_rules(self) -> Iterator[Rule]: ...

    @abstractmethod
    def patches(self, pixels: dict[str, Tensor]) -> list[int]:
        """The number of patches in each image or tile."""

    @abstractmethod
    def position_tables(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the encoder needs to know of each patch's position, on the host. One is "position_ids"."""

    def prepare(self, prompt: Prompt) -> Prompt:
        """The prompt with position tables among its pixels, as the encoder takes them.

        The trainer calls this in the loader's threads, so that the GPU does not wait for it.
        """
        if not prompt.pixels or "position_ids" in prompt.pixels:
            return prompt
        return replace(prompt, pixels=prompt.pixels | self.position_tables(prompt.pixels))

    @property
    def recurrent_layers(self) -> int:
        return list(getattr(self.text, "layer_types", None) or ()).count("linear_attention")

    def is_sparse(self, layer: int) -> bool:
        return bool(self.experts and layer in self.experts.layers)

    def mlp_width(self, layer: int) -> int:
        """Of the MLP that all tokens take, which tensor ranks cut."""
        return (
            self.experts.shared_width
            if self.experts and self.is_sparse(layer)
            else self.text.intermediate_size
        )

    def visual_tokens(self, pixels: dict[str, Tensor]) -> int:
        return sum(self.patches(pixels)) * self.vision.hidden_size // self.merged_width

    def mixer(self, layer: int, parts: LayerClasses) -> ModuleSpec:
        return attention_spec(parts, causal=True, qk_norm=self.options.get("qk_layernorm", False))

    def positions(self, prompt: Prompt) -> Tensor:
        """[3, length]: each token's time, row and column."""
        return torch.arange(len(prompt.token_ids)).expand(3, -1)

    def divided_sizes(self) -> dict[str, int]:
        """What the tensor-parallel size must divide."""
        return {
            "key-value heads": self.text.num_key_value_heads,
            "MLP units": math.gcd(*map(self.mlp_width, range(self.text.num_hidden_layers))),
            "vision heads": self.vision.num_attention_heads,
            "vision MLP units": self.vision.intermediate_size,
        }

    def padded_vocab_size(self, ranks: int) -> int:
        unit = 8 * ranks  # keeps each shard aligned for tensor cores
        return -(-self.text.vocab_size // unit) * unit

    def rules(self, ranks: int) -> dict[str, Rule]:
        """Every parameter of the whole model, at a tensor-parallel size."""
        hidden = self.text.hidden_size
        embedding = f"{self.text_prefix}.embed_tokens.weight"
        head = embedding if self.config.tie_word_embeddings else "lm_head.weight"
        rules = [*self.vision_rules(), *norm("decoder.final_layernorm", f"{self.text_prefix}.norm", hidden)]
        for name, source in (EMBEDDING, embedding), (HEAD, head):
            part = Part(source, (self.text.vocab_size, hidden), length=self.padded_vocab_size(ranks))
            rules.append(Rule(name, (part,), dim=0))
        for layer in range(self.text.num_hidden_layers):
            ours, theirs = f"decoder.layers.{layer}", f"{self.text_prefix}.layers.{layer}"
            rules += [
                *norm(f"{ours}.input_layernorm", f"{theirs}.input_layernorm", hidden),
                *self.mixer_rules(layer, f"{ours}.self_attention", theirs),
                *norm(f"{ours}.pre_mlp_layernorm", f"{theirs}.post_attention_layernorm", hidden),
            ]
            if self.experts and self.is_sparse(layer):
                rules += self.experts.rules(f"{ours}.mlp", f"{theirs}.mlp")
            else:
                rules += gated_mlp(f"{ours}.mlp", f"{theirs}.mlp", hidden, self.mlp_width(layer))
        return {rule.name: rule for rule in rules}

    def mixer_rules(self, layer: int, ours: str, theirs: str) -> Iterator[Rule]:
        hidden, size, groups = self.text.hidden_size, self.text.head_dim, self.text.num_key_value_heads
        width, theirs = self.text.num_attention_heads * size, f"{theirs}.self_attn"
        query = f"{theirs}.q_proj"
        parts = [Part(query, (width, hidden))]
        if self.options.get("attention_output_gate"):
            # Hugging Face puts each head's gate after its query; Megatron, a group's gates after its queries.
            parts = [Part(query, (2 * width, hidden), start, size, every=2 * size) for start in (0, size)]
        parts += [Part(f"{theirs}.{name}_proj", (groups * size, hidden)) for name in "kv"]
        yield from column_linear(f"{ours}.linear_qkv", parts, groups)
        yield from row_linear(f"{ours}.linear_proj", f"{theirs}.o_proj", hidden, width)
        for name in "qk" if self.options.get("qk_layernorm") else "":
            yield from norm(f"{ours}.{name}_layernorm", f"{theirs}.{name}_norm", size)

    def vision_layer_rules(self, layer: int, qkv: list[Part], others: list[str]) -> Iterator[Rule]:
        """`others` name the two norms, the attention's output and the MLP's two layers."""
        ours, heads = f"encoder.block.layers.{layer}", self.vision.num_attention_heads
        hidden, ffn = self.vision.hidden_size, self.vision.intermediate_size
        norm1, norm2, proj, fc1, fc2 = others
        yield from norm(f"{ours}.input_layernorm", norm1, hidden, bias=True)
        yield from column_linear(f"{ours}.self_attention.linear_qkv", qkv, heads, bias=True)
        yield from row_linear(f"{ours}.self_attention.linear_proj", proj, hidden, hidden, bias=True)
        yield from norm(f"{ours}.pre_mlp_layernorm", norm2, hidden, bias=True)
        yield from column_linear(f"{ours}.mlp.linear_fc1", [Part(fc1, (ffn, hidden))], bias=True)
        yield from row_linear(f"{ours}.mlp.linear_fc2", fc2, hidden, ffn, bias=True)
