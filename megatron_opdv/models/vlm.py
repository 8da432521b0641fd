"""One rank's share of a vision-language model: a pipeline stage, cut across the tensor-parallel group."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn
from torch.nn import functional

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.models.families.base import HEAD, Family
from megatron_opdv.models.flops import Flops
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.layers import LayerClasses, base_config, build_block
from megatron_opdv.models.lora.layers import adapt, let_gradients_in
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import with_adapters
from megatron_opdv.models.rotary import TextRotary
from megatron_opdv.models.weight_map import Rule, local_name


class VisionLanguageModel(MegatronModule):
    """The first stage holds the encoder, the projector and the embedding; the last, the head's weight."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, family: Family, layout: Layout, dims: ParallelDims, lora: Lora | None = None) -> None:
        config = _language_config(family, layout)
        super().__init__(config)
        self.family, self.dims, self.lora, self.flops = family, dims, lora, Flops(family, frozen=bool(lora))
        self.rules = with_adapters(family.rules(dims.tensor.size()), lora)
        self.pre_process, self.post_process = dims.first_stage, dims.last_stage
        self.share_embeddings_and_output_weights = tied = bool(family.config.tie_word_embeddings)
        self.stage_layers = layout.stages(config.num_layers)[dims.pipeline.rank()]
        table = family.padded_vocab_size(layout.tensor_model_parallel_size), config.hidden_size
        if self.pre_process:
            self.encoder = family.encoder(layout)
            self.projector = family.projector(layout)
            self.embedding = tensor_parallel.VocabParallelEmbedding(*table, init_method=None, config=config)
        self.rotary = TextRotary(family.text)
        parts = LayerClasses.of(layout)
        mixers = [family.mixer(layer, parts) for layer in self.stage_layers]
        sparse = [index for index, layer in enumerate(self.stage_layers) if family.is_sparse(layer)]
        self.decoder = build_block(config, parts, mixers, self.pre_process, self.post_process, sparse)
        if self.post_process and not (tied and self.pre_process):
            # Only its weight is used: the loss multiplies by it chunk by chunk.
            self.output_layer = tensor_parallel.VocabParallelEmbedding(
                *table, init_method=None, config=config
            )
        if tied and (self.pre_process or self.post_process):
            # Tell Megatron that the weight is tied, so that it adds the gradients of embedding and head,
            # and counts the weight once in the gradient's norm.
            alone = self.pre_process and self.post_process
            marks = {"zero_out_wgrad": alone, "shared_embedding": not alone, "shared": not self.pre_process}
            vars(self.shared_embedding_or_output_weight()).update(marks)
        if lora:
            for name, _ in list(self.named_parameters()):
                adapt(self.get_submodule(name.rpartition(".")[0]), self._rule(name), lora, dims.tensor.size())
            for block in (each for each in self.modules() if isinstance(each, TransformerBlock)):
                let_gradients_in(block)

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.weight if self.pre_process else self.output_layer.weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def vocabulary(self) -> dict[str, Any]:
        """What the loss must know of the head's rows."""
        return {"vocab_size": self.family.text.vocab_size, "group": self.dims.tensor}

    @property
    def head_weight(self) -> Tensor:
        return (self.output_layer if hasattr(self, "output_layer") else self.embedding).weight

    @property
    def in_lockstep(self) -> bool:
        """Whether other replicas hold some of its experts, so that all must make the same passes."""
        return bool(self.family.experts) and self.dims.tensor.size() % self.dims.expert.size() > 0

    def all_reduce_max(self, *counts: int) -> list[int]:
        """In lockstep, the largest of each that any replica has."""
        if not self.in_lockstep:
            return list(counts)
        largest = torch.tensor(counts).to(self.device, non_blocking=True)
        torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, self.dims.data_and_context)
        return largest.tolist()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For passes with no gradient, for which Megatron need not prepare to recompute."""
        self.eval()
        try:
            yield
        finally:
            self.train()

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(tensors[0])

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        segments: Segments,
        visual_rows: Tensor,
        visual: Tensor | None,
    ) -> Tensor:
        """Return the next stage's input, or on the last stage the final hidden states, [tokens, hidden]."""
        hidden, deepstack = self._embed(token_ids, visual_rows, visual) if self.pre_process else (None, None)
        hidden = self.decoder(
            hidden,
            None,
            context=deepstack,
            rotary_pos_emb=self.rotary(positions),
            packed_seq_params=segments,
        )
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        return hidden.squeeze(1)

    def mapped_parameters(self) -> Iterator[tuple[Rule, nn.Parameter]]:
        return ((self._rule(name), parameter) for name, parameter in self.named_parameters())

    def _rule(self, name: str) -> Rule:
        name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda at: str(self.stage_layers[int(at[0])]), name)
        return self.rules[local_name(name)]

    @cached_property
    def parameters_by_stage(self) -> list[list[tuple[str, torch.dtype]]]:
        """Each one's name and type. All stages must first ask at the same time."""
        pipeline = self.dims.pipeline
        own = [(rule.name, each.dtype) for rule, each in self.mapped_parameters()]
        lists = [own] * pipeline.size()
        if pipeline.size() > 1:
            torch.distributed.all_gather_object(lists, own, group=pipeline)
        return lists

    def _embed(
        self, token_ids: Tensor, visual_rows: Tensor, visual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        hidden, deepstack = self.embedding(token_ids), None
        if (padding := self.family.text.pad_token_id) is not None:
            # As in transformers, the padding token's embedding gets no gradient.
            hidden = torch.where((token_ids == padding)[:, None], hidden.detach(), hidden)
        if visual is not None:
            hidden = hidden.index_copy(0, visual_rows, visual[0])
            if len(visual) > 1:
                deepstack = hidden.new_zeros(len(hidden), len(visual) - 1, hidden.shape[1])
                deepstack = self._own_tokens(
                    deepstack.index_copy_(0, visual_rows, visual[1:].transpose(0, 1))
                )
                deepstack = deepstack.transpose(0, 1)[:, :, None]
        return self._own_tokens(hidden)[:, None], deepstack

    def _own_tokens(self, tensor: Tensor) -> Tensor:
        return (
            tensor_parallel.scatter_to_sequence_parallel_region(tensor)
            if self.config.sequence_parallel
            else tensor
        )


def stage_of(name: str, stages: list[range]) -> int:
    """The pipeline stage that holds a parameter."""
    if layer := re.match(r"decoder\.layers\.(\d+)", name):
        return next(stage for stage, layers in enumerate(stages) if int(layer[1]) in layers)
    return len(stages) - 1 if name == HEAD or name.startswith("decoder.") else 0


def _language_config(family: Family, layout: Layout) -> TransformerConfig:
    text = family.text
    stages = layout.stages(text.num_hidden_layers)
    uneven = len({len(stage) for stage in stages}) > 1
    return base_config(
        layout,
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=getattr(text, "intermediate_size", None),
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=text.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        sequence_parallel=layout.sequence_parallel,
        pipeline_model_parallel_size=len(stages),
        pipeline_model_parallel_layout=_megatron_layout(stages) if uneven else None,
        variable_seq_lengths=True,
        # Megatron then sums gradients over packs and ranks; the token weights hold the step's normaliser.
        calculate_per_token_loss=True,
        gradient_accumulation_fusion=layout.transformer_engine,
        recompute_granularity=layout.recompute_granularity,
        recompute_method=layout.recompute_method,
        recompute_num_layers=layout.recompute_num_layers,
        recompute_modules=list(layout.recompute_modules) or None,
        **family.options,
        **(family.experts.options(layout) if family.experts else {}),
    )


def _megatron_layout(stages: list[range]) -> str:
    return "E" + "|".join("t" * len(stage) for stage in stages) + "L"
