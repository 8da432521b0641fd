"""The memory that a pack takes besides weights and state, and how many layers to recompute to fit it."""

import math
from typing import Any

from megatron_opdv.loss.shard import CHUNK_LOGITS
from megatron_opdv.training.batches.packing import Pack
from megatron_opdv.training.planning.workload import ModelShape, Workload


class Activations:
    """Of one pipeline stage on a GPU, counted from what each layer keeps for its backward pass."""

    def __init__(self, model: ModelShape, workload: Workload, stage: int) -> None:
        self._model = model
        self._workload = workload
        self._layout = model.layout
        stages = self._layout.stages(model.family.text.num_hidden_layers)
        self._first, self._last = stage == 0, stage == len(stages) - 1
        self._in_flight = len(stages) - stage  # packs between their forward and backward passes
        self._trains_encoder = self._first and model.trainable.encoder
        self._trains_projector = any(
            name.startswith("projector.") and rule in model.trainable
            for name, rule in model.trainable.rules(1).items()
        )
        prompts = workload.prompts_per_replica
        self._response_tokens = (
            prompts * workload.settings.rollouts_per_prompt * workload.settings.max_response_length
        )
        self._width = 2 if self._layout.bf16 else 4
        self._ranks = self._layout.tensor_model_parallel_size
        self._hidden = model.family.text.hidden_size / (self._ranks if self._layout.sequence_parallel else 1)
        self._layers = [self._text_layer(layer) for layer in stages[stage]]
        self._mlp_gradients, self._expert_gradient = 3 * max(map(model.family.mlp_width, stages[stage])), 0.0
        if experts := model.family.experts:
            self._mlp_gradients += experts.chosen * (2 * experts.width + 2 * experts.hidden)
            own = (
                experts.count / self._layout.expert_model_parallel_size * (not workload.settings.has_adapters)
            )
            self._expert_gradient = own * 2 * experts.width * experts.hidden

    def least_bytes(self, tokens: float, patches: float) -> float:
        """Bytes, with the most recomputation that the flags allow."""
        layout, count = self._layout, len(self._layers)
        if layout.recompute_granularity != "full":
            return self.of(tokens, patches, 0, 0)
        some = layout.recompute_method == "block" and not layout.recompute_as_needed
        text = min(count, layout.recompute_num_layers or 0) if some else count
        return self.of(tokens, patches, text, self._model.family.vision.num_hidden_layers)

    def of(self, tokens: float, patches: float, text: int, vision: int) -> float:
        """Bytes, with the first `text` and `vision` layers recomputed."""
        family, layers = self._model.family, self._layers
        kept = tokens * (text * self._hidden + sum(layers[text:]) + 4 * family.text.hidden_size)
        # These take turns: a chunk of logits, and a layer's recomputation with its MLP's gradients.
        passing = (
            tokens * (max(layers) * bool(text) + self._mlp_gradients / self._ranks) + self._expert_gradient
        )
        passing = max(passing, self._logits(tokens) / self._width)
        if self._first:
            width, levels = family.vision.hidden_size, 1 + family.deepstack_levels
            layer = 4 * width + (4 * width + 2 * family.vision.intermediate_size) / self._ranks
            kept += levels * (
                4 * patches * width * self._trains_projector + 2 * tokens * family.text.hidden_size
            )
            if self._trains_encoder:
                kept += patches * ((6 + vision) * width + (family.vision.num_hidden_layers - vision) * layer)
            # A frozen encoder has ended before its pack keeps anything.
            passing = max(passing, patches * layer * 1.5 - kept * (not self._trains_encoder))
        return self._width * (self._in_flight * kept + passing) + self._ends()

    def forward_only_bytes(self, tokens: float, patches: float) -> float:
        """Bytes of a pass that keeps nothing, such as a sampler's over its prompts."""
        vision, levels = self._model.family.vision, 1 + self._model.family.deepstack_levels
        encoder = patches * (
            (4 + 2 * levels) * vision.hidden_size + 2 * vision.intermediate_size / self._ranks
        )
        decoder = tokens * (0.7 * max(self._layers) + 2 * levels * self._model.family.text.hidden_size)
        return self._width * max(encoder * self._first, decoder)

    def layers_to_recompute(self, tokens: int, patches: float, room: float) -> tuple[int, int]:
        """The fewest text and vision layers to recompute. Both save about as much memory for their work."""
        text, vision = len(self._layers), self._model.family.vision.num_hidden_layers * self._trains_encoder
        choices = [(count, math.ceil(count * vision / text)) for count in range(text + 1)]
        return next((each for each in choices if self.of(tokens, patches, *each) <= room), choices[-1])

    def _text_layer(self, layer: int) -> float:
        """Numbers a token."""
        family, text = self._model.family, self._model.family.text
        mlp: float = 3 * family.mlp_width(layer)
        if (experts := family.experts) and family.is_sparse(layer):  # as if they were evenly loaded
            # Adapters leave the experts frozen, so their two products keep no inputs.
            inputs = (experts.width + experts.hidden) * (not self._workload.settings.has_adapters)
            choice = 20 / self._width + 1  # two int64 places, and its chance in float32 and in our type
            mlp += experts.chosen * (2 * experts.width + inputs + choice)
            mlp += 4 * experts.count + 2 * experts.hidden
        if family.recurrent_layers and text.layer_types[layer] == "linear_attention":
            keys = text.linear_num_key_heads * text.linear_key_head_dim
            mixer = 4 * keys + 10 * text.linear_num_value_heads * text.linear_value_head_dim
        else:
            queries, keys = (n * text.head_dim for n in (text.num_attention_heads, text.num_key_value_heads))
            gate = 3 * queries * bool(family.options.get("attention_output_gate"))
            # The projection's output and what is split from it, attention's output and its log-sum-exp.
            mixer = 3 * queries + 4 * keys + gate + 4 * text.num_attention_heads / self._width
            mixer += queries * (self._layout.context_parallel_size > 1)  # the output, by heads and by tokens
        return 4 * self._hidden + (mixer + mlp) / self._ranks

    def _logits(self, tokens: float) -> float:
        """Bytes."""
        vocabulary = self._model.family.text.vocab_size / self._ranks
        return 4 * min(CHUNK_LOGITS["cuda"], min(tokens, self._response_tokens) * vocabulary) * self._last

    def _ends(self) -> float:
        """Bytes for the embedding's gradient, and the teacher's states of a whole step."""
        workload = self._workload
        text = self._model.family.text
        rows = text.vocab_size / self._ranks * (self._first and not workload.settings.has_adapters)
        states = self._response_tokens * (self._last and workload.method.has_teacher)
        return self._width * (
            rows * text.hidden_size + states * (workload.teacher or self._model).family.text.hidden_size
        )


class RecomputeAsNeeded:
    """Sets, before each pack, how many of the student's layers Megatron recomputes."""

    def __init__(self, activations: Activations, room: float) -> None:
        self._activations, self._room = activations, room
        self.most = 0.0  # the largest estimate of a pack so far

    def __call__(self, model: Any, pack: Pack) -> None:
        images = (job.prompt.pixels for job in pack.jobs if job.prompt.pixels and model.pre_process)
        patches = sum(sum(model.family.patches(pixels)) for pixels in images)
        patches /= model.dims.context.size
        # Recomputing a layer repeats its experts' exchanges, so replicas that share those must agree.
        text, vision = model.all_reduce_max(
            *self._activations.layers_to_recompute(len(pack.token_ids), patches, self._room)
        )
        self.most = max(self.most, self._activations.of(len(pack.token_ids), patches, text, vision))
        model.config.recompute_num_layers = text
        if model.pre_process:
            model.encoder.block.config.recompute_num_layers = vision
