"""One rank's share of a vision-language model: a pipeline stage, sharded over the tensor-parallel group.

A `Family` describes the architecture. The "weight map" has a `Rule` for each parameter, which says which
Hugging Face tensors it holds. A replica is the ranks that work on the same micro-batches ("packs").
DeepStack adds further "levels" of image features to the outputs of the first decoder layers.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.distributed.dims import ParallelDims
from megatron_opdv.models.families.base import HEAD, Family
from megatron_opdv.models.flops import Flops
from megatron_opdv.models.layers.block import build_block, transformer_config
from megatron_opdv.models.layers.classes import LayerClasses
from megatron_opdv.models.layers.context import AttentionContext
from megatron_opdv.models.layers.linear import LinearConverter, convert_linear_layers
from megatron_opdv.models.layers.rotary import TextRotary
from megatron_opdv.models.lora.layers import LoraConverter, require_input_gradients
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import with_adapters
from megatron_opdv.models.weight_map import Rule, local_name

_DECODER_LAYER = re.compile(r"decoder\.layers\.(?P<index>\d+)\.(?P<rest>.*)")


class VisionLanguageModel(MegatronModule):
    """The first stage holds the encoder, the projector and the embedding; the last, the head's weight.

    Its parameters have no values until `load_weights` fills them.

    Args:
        family: Describes the model.
        layout: How it is spread over ranks, and its dtype.
        dims: This rank's process groups.
        lora: The adapters to add, if any.
        converters: Change the linear layers before any adapters are added to them. With any, the language
            model is built in host memory that is never written, so a replaced weight never reaches a GPU.

    Attributes:
        rules: The weight map of the whole model and its adapters, by parameter name.
        stage_layers: The indices, in the whole model, of this stage's layers.
        input_width: That of the previous stage's output: the hidden states, then what the layers carry.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        family: Family,
        layout: Layout,
        dims: ParallelDims,
        lora: Lora | None = None,
        converters: Sequence[LinearConverter] = (),
    ) -> None:
        super().__init__(_language_config(family, layout))
        if converters:
            self.config.use_cpu_initialization = True
        self.family = family
        self.dims = dims
        self.lora = lora
        self.logit_cap = family.decoder_settings.logit_cap
        self.flops = Flops(family, frozen=lora is not None)
        self.rules = with_adapters(family.rules(dims.tensor.size()), lora)
        self.stage_layers = layout.stages(self.config.num_layers)[dims.pipeline.rank()]
        self.input_width = self.config.hidden_size + family.carried_width(self.stage_layers[0], layout)

        # Megatron reads these three.
        self.pre_process = dims.first_stage
        self.post_process = dims.last_stage
        self.share_embeddings_and_output_weights = bool(family.config.tie_word_embeddings)

        # As in transformers, the scale is rounded to the weights' dtype.
        scale = family.decoder_settings.embedding_scale
        self._embedding_scale = float(torch.tensor(scale, dtype=self.config.params_dtype, device="cpu"))
        if self.pre_process:
            self.encoder = family.build_encoder(layout)
            self.projector = family.build_projector(layout)
            self.embedding = self._build_vocabulary_table()
            self.layer_inputs = family.build_layer_inputs(self.config, LayerClasses.of(layout))
        self.rotary = TextRotary(kind.rope for kind in family.layers)
        self.decoder = self._build_decoder(layout)
        if self.post_process and not self._head_is_embedding:
            # Only its weight is used: the loss multiplies by it chunk by chunk.
            self.output_layer = self._build_vocabulary_table()
        self._mark_tied_weight()

        if lora:
            converters = [*converters, LoraConverter(lora, dims.tensor.size(), self.config.params_dtype)]
        if converters:
            convert_linear_layers(self, converters, self._rule_of)
        if lora:
            for module in self.modules():
                if isinstance(module, TransformerBlock):
                    require_input_gradients(module)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    @property
    def vocabulary(self) -> dict[str, Any]:
        """The keyword arguments that describe the LM head to the loss's functions.

        They are the vocabulary's size without padding, the group that shards it, and the soft cap on
        logits.
        """
        vocab_size = self.family.text.vocab_size
        return {"vocab_size": vocab_size, "group": self.dims.tensor, "logit_cap": self.logit_cap}

    @property
    def head_weight(self) -> Tensor:
        """This rank's shard of the output layer, [vocabulary shard, hidden]. Only the last stage has it."""
        if self.post_process and not self._head_is_embedding:
            return self.output_layer.weight
        return self.embedding.weight

    @property
    def shares_experts(self) -> bool:
        """Whether other replicas hold some of its experts, so that all must make equally many passes.

        That is so in a model with experts, unless each expert-parallel group lies within one tensor group.
        """
        if self.family.experts is None:
            return False
        expert_group_fits_in_tensor_group = self.dims.tensor.size() % self.dims.expert.size() == 0
        return not expert_group_fits_in_tensor_group

    def all_reduce_max(self, *counts: int) -> list[int]:
        """Return the maximum of each count over all replicas if expert parallelism spans them.

        Those replicas must then run equally many micro-batches, as each is an all-to-all among them.
        Otherwise the counts are returned as they are, with no communication.
        """
        if not self.shares_experts:
            return list(counts)
        largest = torch.tensor(counts).to(self.device, non_blocking=True)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.dims.data_and_context)
        return largest.tolist()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to eval mode, so that Megatron does not prepare to recompute passes with no gradient."""
        self.eval()
        try:
            yield
        finally:
            self.train()

    def shared_embedding_or_output_weight(self) -> Tensor:
        """Return this stage's copy of a tied weight. Megatron calls this to add the two copies' gradients."""
        return self.embedding.weight if self.pre_process else self.output_layer.weight

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        """Take the previous stage's output for the next pass. Megatron's schedule calls this."""
        self.decoder.set_input_tensor(tensors[0])

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        context: AttentionContext,
        visual_rows: Tensor,
        visual: Tensor | None,
    ) -> Tensor:
        """Run this stage's layers.

        Beside the hidden states, each layer hands the next one further tensor, `carried`, or None. A family
        uses it for one of two things. Under DeepStack it holds the visual features that the first layers
        add, one level each, and is used up within the first stage. For Gemma 4 it holds the per-layer
        embeddings and shared keys and values; a stage's last layer then appends it to its output.

        Args:
            token_ids: [tokens].
            positions: Each token's time, row and column, [3, tokens].
            context: Says how the tokens form sequences, or holds the sampler's caches.
            visual_rows: The indices of the tokens that `visual` replaces, [visual tokens].
            visual: The projector's output, [levels, visual tokens, hidden]. Level 0 replaces the
                embeddings, and any others are DeepStack's. None without images, and after the first stage.

        Returns:
            On the last stage the final hidden states, [tokens, hidden]; else the next stage's input.
        """
        hidden = None
        if self.pre_process:
            hidden, carried = self._embed(token_ids, visual_rows, visual)
            if self.layer_inputs is not None:  # Gemma 4's per-layer embeddings
                carried = self.layer_inputs(token_ids, hidden)
        else:
            carried = self._split_off_carried()
        hidden = self.decoder(
            hidden,
            attention_mask=None,
            context=carried,  # Megatron's cross-attention input, which is otherwise unused here
            rotary_pos_emb=self.rotary(positions),
            packed_seq_params=context,
        )
        if not self.post_process:
            return hidden
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        return hidden.squeeze(1)

    def mapped_parameters(self) -> Iterator[tuple[Rule, nn.Parameter]]:
        """Yield each of this rank's parameters, after its rule in the weight map."""
        for name, parameter in self.named_parameters():
            yield self._rule_of(name), parameter

    @cached_property
    def parameters_by_stage(self) -> list[list[tuple[str, torch.dtype]]]:
        """For each pipeline stage, its parameters' rule names and dtypes.

        The first access is a collective over the pipeline group, so every stage must make it at the same
        point.
        """
        pipeline = self.dims.pipeline
        local = [(rule.name, parameter.dtype) for rule, parameter in self.mapped_parameters()]
        by_stage = [local] * pipeline.size()
        if pipeline.size() > 1:
            dist.all_gather_object(by_stage, local, group=pipeline)
        return by_stage

    @property
    def _head_is_embedding(self) -> bool:
        """Whether the weights are tied and there is one stage, so that one parameter serves as both."""
        return self.share_embeddings_and_output_weights and self.pre_process and self.post_process

    def _build_vocabulary_table(self) -> tensor_parallel.VocabParallelEmbedding:
        """Build the embedding or the head: [padded vocabulary, hidden], sharded by rows."""
        rows = self.family.padded_vocab_size(self.config.tensor_model_parallel_size)
        return tensor_parallel.VocabParallelEmbedding(
            rows, self.config.hidden_size, init_method=None, config=self.config
        )

    def _build_decoder(self, layout: Layout) -> TransformerBlock:
        """Build this stage's layers of the language model."""
        classes = LayerClasses.of(layout)
        attention_specs = []
        moe_layers = []
        for index, layer in enumerate(self.stage_layers):
            kind = self.family.layers[layer]
            attention_specs.append(kind.module_spec(classes, self.rotary.pairs_of(kind.rope)))
            if self.family.has_experts(layer):
                moe_layers.append(index)
        decoder = build_block(
            self.config,
            classes,
            attention_specs,
            first_stage=self.pre_process,
            final_norm=self.post_process,
            moe_layers=moe_layers,
            layer_specs=[self.family.layer_spec(layer, layout, classes) for layer in self.stage_layers],
        )
        decoder.layers[-1].ends_stage = not self.post_process
        if self.family.decoder_settings.post_norms:
            for layer_module in decoder.layers:
                layer_module.add_post_norms(classes.norm)
        return decoder

    def _mark_tied_weight(self) -> None:
        """Have Megatron add the gradients of a tied embedding and head, and count them once in the norm."""
        holds_a_copy = self.pre_process or self.post_process
        if not (self.share_embeddings_and_output_weights and holds_a_copy):
            return
        attributes = vars(self.shared_embedding_or_output_weight())
        attributes["zero_out_wgrad"] = self._head_is_embedding  # one parameter gets both gradients
        attributes["shared_embedding"] = not self._head_is_embedding  # two stages each hold a copy
        attributes["shared"] = not self.pre_process  # the last stage's copy is left out of the norm

    def _rule_of(self, name: str) -> Rule:
        """Return a parameter's entry in the weight map, given its name on this stage.

        That name counts layers from the start of the stage, and the map's from the start of the model.
        """
        match = _DECODER_LAYER.fullmatch(name)
        if match:
            layer = self.stage_layers[int(match["index"])]
            name = f"decoder.layers.{layer}.{match['rest']}"
        return self.rules[local_name(name)]

    def _split_off_carried(self) -> Tensor | None:
        """Split the previous stage's output into the hidden states and the extra tensor that layers pass on.

        The decoder's input becomes the hidden states. The extra tensor is returned, or None without one.
        """
        hidden_size = self.config.hidden_size
        if self.input_width == hidden_size:
            return None
        hidden, carried = self.decoder.input_tensor.split([hidden_size, self.input_width - hidden_size], -1)
        self.decoder.set_input_tensor(hidden.clone(memory_format=torch.contiguous_format))
        return carried

    def _embed(
        self, token_ids: Tensor, visual_rows: Tensor, visual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the first layer's input, [tokens, 1, hidden], and DeepStack's [levels, tokens, 1, hidden].

        Under sequence parallelism both have only this rank's tokens. The second is None without DeepStack.
        """
        hidden = self.embedding(token_ids)
        pad_token_id = self.family.text.pad_token_id
        if pad_token_id is not None:
            # As in transformers, the padding token's embedding gets no gradient.
            is_padding = token_ids == pad_token_id
            hidden = torch.where(is_padding[:, None], hidden.detach(), hidden)
        if self._embedding_scale != 1.0:
            hidden = hidden * self._embedding_scale

        deepstack = None
        if visual is not None:
            hidden = hidden.index_copy(0, visual_rows, visual[0])
            if len(visual) > 1:
                deepstack = self._spread_deepstack(visual[1:], visual_rows, hidden)
        return self._local_tokens(hidden)[:, None], deepstack

    def _spread_deepstack(self, levels: Tensor, visual_rows: Tensor, hidden: Tensor) -> Tensor:
        """From [levels, visual tokens, hidden] to [levels, this rank's tokens, 1, hidden], zero for text."""
        num_tokens, hidden_size = hidden.shape
        by_token = hidden.new_zeros(num_tokens, len(levels), hidden_size)
        by_token.index_copy_(0, visual_rows, levels.transpose(0, 1))
        return self._local_tokens(by_token).transpose(0, 1)[:, :, None]

    def _local_tokens(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of [tokens, ...] under sequence parallelism, and else all of it."""
        if not self.config.sequence_parallel:
            return tensor
        return tensor_parallel.scatter_to_sequence_parallel_region(tensor)


def stage_of(name: str, stages: list[range]) -> int:
    """Return the pipeline stage that holds a parameter, given its rule's name and each stage's layers.

    The head and the final norm are on the last stage. All else outside the decoder's layers is on the
    first.
    """
    match = _DECODER_LAYER.fullmatch(name)
    if match:
        layer = int(match["index"])
        return next(stage for stage, layers in enumerate(stages) if layer in layers)
    if name == HEAD or name.startswith("decoder."):
        return len(stages) - 1
    return 0


def _language_config(family: Family, layout: Layout) -> TransformerConfig:
    """Return Megatron's config of the whole language model."""
    num_layers = len(family.layers)
    stages = layout.stages(num_layers)
    dense_widths = [family.mlp_width(layer) for layer in range(num_layers) if not family.has_experts(layer)]

    # Megatron wants a number of heads even where no layer has attention.
    options = {"num_attention_heads": family.text.num_attention_heads}
    options |= family.decoder_settings.megatron_options()
    for kind in family.layers:
        options |= kind.megatron_options()
    if family.experts:
        options |= family.experts.megatron_options(layout)

    return transformer_config(
        layout,
        num_layers=num_layers,
        hidden_size=family.text.hidden_size,
        ffn_hidden_size=dense_widths[0] if dense_widths else None,
        sequence_parallel=layout.sequence_parallel,
        pipeline_model_parallel_size=len(stages),
        pipeline_model_parallel_layout=_uneven_pipeline_layout(stages),
        variable_seq_lengths=True,
        # Megatron then sums gradients over packs and ranks; the token weights hold the step's normaliser.
        calculate_per_token_loss=True,
        gradient_accumulation_fusion=layout.transformer_engine,
        recompute_granularity=layout.recompute_granularity,
        recompute_method=layout.recompute_method,
        recompute_num_layers=layout.recompute_num_layers,
        recompute_modules=list(layout.recompute_modules) or None,
        **options,
    )


def _uneven_pipeline_layout(stages: list[range]) -> str | None:
    """Return Megatron's layout string, such as "Ettt|tL", or None if all stages have equally many layers.

    In it E is the embedding, t a transformer layer, L the loss, and | the end of a stage.
    """
    if len({len(stage) for stage in stages}) == 1:
        return None
    layers = "|".join("t" * len(stage) for stage in stages)
    return f"E{layers}L"
