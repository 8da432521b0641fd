"""The memory that a pack takes besides weights and state, and how many layers to recompute to fit it.

Sizes are counted in elements of the model's dtype, and turned into bytes at the end.

A pack is a packed micro-batch. A "level" is one set of visual features: the encoder's last, and one more for
each layer that DeepStack feeds. The "carried" tensor passes from layer to layer beside the hidden states: in
Gemma 4 it holds per-layer embeddings and shared keys and values, and most models have none.
"""

import math

from megatron_opdv.loss.shard import CHUNK_LOGITS
from megatron_opdv.models.layers.four_bit import quantised_shapes
from megatron_opdv.models.precision import FLOAT32_BYTES, element_bytes
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.packing import Pack
from megatron_opdv.training.planning.workload import ModelShape, Workload


class Activations:
    """Estimates one pipeline stage's activations on a GPU, from what each layer saves for its backward pass.

    Every method takes a pack's size as `tokens`, and as `patches` in its images.

    Args:
        model: The student or a frozen teacher.
        workload: The run that it is part of.
        stage: The index of the pipeline stage.

    Attributes:
        dequantised_bytes: Of the largest 4-bit weight, as it is during its layer's product; or 0.
    """

    def __init__(self, model: ModelShape, workload: Workload, stage: int) -> None:
        settings = workload.settings
        layout = model.layout
        family = model.family
        self._workload = workload
        self._layout = layout
        self._family = family
        self._element_bytes = element_bytes(layout)
        self._ranks = layout.tensor_model_parallel_size
        self._encoder_ranks = self._ranks if family.encoder_is_sharded else 1

        stages = layout.stages(family.text.num_hidden_layers)
        self._is_first_stage = stage == 0
        self._is_last_stage = stage == len(stages) - 1
        self._packs_in_flight = len(stages) - stage  # between their forward and backward passes
        self._trains_encoder = self._is_first_stage and model.trainable.encoder
        self._trains_projector = any(
            name.startswith("projector.") and rule in model.trainable
            for name, rule in model.trainable.rules(ranks=1).items()
        )

        shapes = quantised_shapes(family, self._ranks) if model.four_bit else ()
        self.dequantised_bytes = self._element_bytes * max(map(math.prod, shapes), default=0)

        responses = workload.prompts_per_replica * settings.rollouts_per_prompt
        self._response_tokens = responses * settings.max_response_length  # in a whole step

        # These count elements per token on one rank.
        self._residual: float = family.text.hidden_size  # one copy of the residual stream
        if layout.sequence_parallel:
            self._residual /= self._ranks
        self._saved_by_layer = [self._saved_by_text_layer(layer) for layer in stages[stage]]
        self._carried = self._carried_elements(stages[stage])
        self._mlp_gradients = self._mlp_gradient_elements(stages[stage])

    def least_bytes(self, tokens: float, patches: float) -> float:
        """Return the peak bytes of training, with the most recomputation that the flags allow."""
        layout = self._layout
        if layout.recompute_granularity != "full":
            return self.training_bytes(tokens, patches, text_layers=0, vision_layers=0)
        text_layers = len(self._saved_by_layer)
        if layout.recompute_method == "block" and not layout.recompute_as_needed:
            text_layers = min(text_layers, layout.recompute_num_layers or 0)
        return self.training_bytes(tokens, patches, text_layers, self._family.vision.num_hidden_layers)

    def training_bytes(self, tokens: float, patches: float, text_layers: int, vision_layers: int) -> float:
        """Return the peak bytes of training, with the first `text_layers` and `vision_layers` recomputed."""
        # A recomputed layer saves only its input.
        saved_per_token = text_layers * self._residual + sum(self._saved_by_layer[text_layers:])
        # Four more hidden states a token are allowed for what is saved outside the layers.
        saved = tokens * (saved_per_token + self._carried + 4 * self._family.text.hidden_size)

        # A layer's backward pass (its recomputation and its MLP's gradients) and a chunk of logits never
        # exist at once, so only the larger counts.
        recomputation = max(self._saved_by_layer) if text_layers else 0
        gradients = tokens * self._mlp_gradients
        # While a weight is dequantised, at most half of those gradients exist beside what the layer saved.
        gradients = max(gradients, gradients / 2 + self.dequantised_bytes / self._element_bytes)
        layer_backward = tokens * recomputation + gradients + self._expert_gradient_elements()
        loss = self._logit_bytes(tokens) / self._element_bytes + self._teacher_state_elements(tokens)
        transient = max(layer_backward, loss)

        if self._is_first_stage:
            saved += self._saved_by_vision(tokens, patches, vision_layers)
            # The encoder's working memory is taken as one and a half of its layers' activations.
            encoder_pass = 1.5 * patches * self._saved_by_vision_layer()
            if not self._trains_encoder:
                encoder_pass = patches * self._family.frozen_encoder_elements(self._layout)
                encoder_pass -= saved  # a frozen encoder has ended before its pack saves anything
            transient = max(transient, encoder_pass)

        elements = self._packs_in_flight * saved + transient + self._embedding_gradient_elements()
        return self._element_bytes * elements

    def forward_only_bytes(self, tokens: float, patches: float) -> float:
        """Return the peak activation bytes of a pass with no gradient: a teacher's, or a sampler's prefill.

        The encoder and the decoder run one after the other, so the larger counts. The factors are rough
        upper bounds, not exact counts; tests/gpu/test_memory.py compares the whole estimate with measured
        peaks. The sampler's key-value cache is counted in `footprint`.
        """
        vision = self._family.vision
        levels = 1 + self._family.deepstack_levels
        encoder = 0.0
        if self._is_first_stage:
            # Per patch: two tensors of the MLP's width, four hidden states, and two for each level of
            # features that the encoder returns.
            mlp = 2 * vision.intermediate_size / self._encoder_ranks
            encoder = patches * ((4 + 2 * levels) * vision.hidden_size + mlp)
        # Per token: one layer's working memory, taken as 70% of what it would save for a backward pass; the
        # tensor that layers hand on, counted as in training; and two copies of each level of visual features.
        layer = 0.7 * max(self._saved_by_layer)
        visual_features = 2 * levels * self._family.text.hidden_size
        decoder = tokens * (layer + self._carried + visual_features)
        return self._element_bytes * max(encoder, decoder)

    def layers_to_recompute(self, tokens: int, patches: float, free_bytes: float) -> tuple[int, int]:
        """Return the fewest text layers and vision layers to recompute so that a pack fits, or else all.

        The two counts grow in step, as both kinds save about as much memory for their work.
        """
        all_text = len(self._saved_by_layer)
        all_vision = self._family.vision.num_hidden_layers if self._trains_encoder else 0
        for text_layers in range(all_text):
            vision_layers = math.ceil(text_layers * all_vision / all_text)
            if self.training_bytes(tokens, patches, text_layers, vision_layers) <= free_bytes:
                return text_layers, vision_layers
        return all_text, all_vision

    def _saved_by_text_layer(self, layer: int) -> float:
        """Return the activation elements that the language layer with this index saves per token."""
        family = self._family
        attention = family.layers[layer].activation_elements(self._layout)
        # A gated MLP saves three tensors of its width: the gate, the up projection and their product.
        mlp = 3 * family.mlp_width(layer) + self._saved_by_experts(layer)
        # Each of the two norms saves its input and output. Post-norms add their own two inputs.
        residuals = 6 if family.decoder_settings.post_norms else 4
        # What a layer saves to take in its per-layer embedding (Gemma 4). It is sharded like the residual.
        own_input = family.layer_input_activation_elements() * self._residual / family.text.hidden_size
        return residuals * self._residual + own_input + (attention + mlp) / self._ranks

    def _carried_elements(self, layers: range) -> float:
        """Return the elements per token of what these layers carry beside the hidden states.

        It is held as it was made, as it was extended, and as its gradient, whatever is recomputed.
        """
        widest = max(self._family.carried_width(layer, self._layout) for layer in layers)
        return 3 * widest * self._residual / self._family.text.hidden_size

    def _saved_by_experts(self, layer: int) -> float:
        """Return the elements per token that a layer's router and experts save, if evenly loaded."""
        experts = self._family.experts
        if experts is None or not self._family.has_experts(layer):
            return 0
        # A choice of an expert has two int64 indices, and its probability in float32 and in our dtype.
        per_choice = (2 * 8 + FLOAT32_BYTES) / self._element_bytes + 1
        # The expert's gate and up projections.
        per_choice += 2 * experts.width
        # With adapters the experts are frozen, so their matrix products save no inputs.
        if not self._workload.settings.has_adapters:
            per_choice += experts.width + experts.hidden
        # Whatever it chooses, a token is allowed four values for each expert's routing, and two hidden
        # states.
        return experts.chosen * per_choice + 4 * experts.count + 2 * experts.hidden

    def _mlp_gradient_elements(self, layers: range) -> float:
        """Return the elements per token of the gradients within the backward pass of one layer's MLP."""
        # The activation's backward pass holds 3 widths, but its saved output is freed by then. That is left
        # as a margin for the gradients of weights, which adapters do not have.
        widths = 2 if self._workload.settings.has_adapters else 3
        elements = widths * max(self._family.mlp_width(layer) for layer in layers)
        experts = self._family.experts
        if experts:
            elements += experts.chosen * (2 * experts.width + 2 * experts.hidden)
        return elements / self._ranks

    def _expert_gradient_elements(self) -> float:
        """Return the elements of the gradient of a layer's larger stack of experts, before it is summed."""
        experts = self._family.experts
        if experts is None or self._workload.settings.has_adapters:
            return 0
        local_experts = experts.count / self._layout.expert_model_parallel_size
        # The larger stack holds the gate and up projections: two matrices for each expert.
        return local_experts * 2 * experts.width * experts.hidden

    def _saved_by_vision_layer(self) -> float:
        """Return the activation elements that one encoder layer saves per patch."""
        return self._family.encoder_layer_activation_elements(self._layout)

    def _saved_by_vision(self, tokens: float, patches: float, recomputed_layers: int) -> float:
        """Return the elements that the encoder, the projector and the visual features save for one pack."""
        vision = self._family.vision
        # Each level's features are allowed two hidden states for each of the pack's tokens.
        per_level = 2 * tokens * self._family.text.hidden_size
        if self._trains_projector:
            visual_tokens = patches / self._family.patches_per_token
            per_level += visual_tokens * self._family.projector_activation_elements()
        elements = (1 + self._family.deepstack_levels) * per_level
        if self._trains_encoder:
            saving_layers = vision.num_hidden_layers - recomputed_layers
            # A recomputed layer saves only its input. Six hidden states are allowed outside the layers.
            elements += patches * (6 + recomputed_layers) * vision.hidden_size
            elements += patches * saving_layers * self._saved_by_vision_layer()
        return elements

    def _logit_bytes(self, tokens: float) -> float:
        """Return the bytes of float32 logits that the loss holds at once on this rank, for a pack's tokens.

        The loss works in chunks of at most CHUNK_LOGITS["cuda"] numbers, and always holds one of the
        student's. It compares student and teacher on the student's K likeliest tokens, and gets the teacher's
        logits for those from the teacher's saved hidden states. To normalise them it needs the teacher's
        log-sum-exp. Where that is not known yet, it must compute a whole chunk of the teacher's logits too.
        """
        if not self._is_last_stage:
            return 0
        vocabulary_shard = self._family.text.vocab_size / self._ranks
        all_logits = min(tokens, self._response_tokens) * vocabulary_shard
        if self._family.decoder_settings.logit_cap:
            all_logits *= 2  # soft-capping stores a derivative beside each logit, in the same chunk
        workload = self._workload
        # The teacher's own forward pass gave the log-sum-exp for one image at temperature 1. That serves
        # unless the method mixes its outputs on several images (`distilled_views` above 1) or sets another
        # temperature. A method with no teacher does neither, and needs one chunk.
        knows_teacher_lse = (
            workload.method.distilled_views == 1 and workload.settings.teacher_temperature == 1
        )
        chunks = 1 if knows_teacher_lse else 2
        return chunks * FLOAT32_BYTES * min(CHUNK_LOGITS["cuda"], all_logits)

    def _teacher_state_elements(self, tokens: float) -> float:
        """Return the elements of the teacher's states for one pack's loss: as uploaded, and joined.

        They count twice, as each prompt's hidden states are uploaded, and `torch.cat` then copies them.
        """
        workload = self._workload
        if not (self._is_last_stage and workload.method.has_teacher):
            return 0
        teacher = workload.teacher.family if workload.teacher else self._family
        return 2 * min(tokens, self._response_tokens) * teacher.text.hidden_size

    def _embedding_gradient_elements(self) -> float:
        """Return the elements of the embedding's gradient, before it is added to the float32 one."""
        if not self._is_first_stage or self._workload.settings.has_adapters:
            return 0
        text = self._family.text
        # Gemma 4 has a second table, of per-layer embeddings. The two gradients never exist at once.
        per_layer_embedding = self._family.carried_width(0, self._layout)
        return text.vocab_size / self._ranks * max(text.hidden_size, per_layer_embedding)


class RecomputeAsNeeded:
    """Sets, before each pack, how many of the student's layers Megatron recomputes.

    Args:
        activations: The estimate for this rank's stage.
        free_bytes: The memory that is left for activations.
    """

    def __init__(self, activations: Activations, free_bytes: float) -> None:
        self._activations = activations
        self._free_bytes = free_bytes
        self.peak_bytes = 0.0  # the largest estimate of a pack so far

    def __call__(self, model: VisionLanguageModel, pack: Pack) -> None:
        """Make `model` recompute the fewest layers with which `pack` fits."""
        tokens = len(pack.token_ids)
        patches = _local_patches(model, pack)
        needed = self._activations.layers_to_recompute(tokens, patches, self._free_bytes)
        # Recomputing a layer repeats its experts' exchanges, so replicas that share those must agree.
        text_layers, vision_layers = model.all_reduce_max(*needed)

        estimate = self._activations.training_bytes(tokens, patches, text_layers, vision_layers)
        self.peak_bytes = max(self.peak_bytes, estimate)
        model.config.recompute_num_layers = text_layers
        if model.pre_process:
            model.encoder.set_recomputed_layers(vision_layers)


def _local_patches(model: VisionLanguageModel, pack: Pack) -> float:
    """Return how many of a pack's patches this rank encodes.

    A sharded encoder splits them over the context ranks. Any other encodes all of them on every rank.
    """
    if not model.pre_process:
        return 0
    patches = 0
    for job in pack.jobs:
        if job.prompt.pixels:
            patches += sum(model.family.patches(job.prompt.pixels))
    if not model.family.encoder_is_sharded:
        return patches
    return patches / model.dims.context.size
