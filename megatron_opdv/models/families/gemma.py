"""What the language models of Gemma 3 and Gemma 4 have in common."""

import math
from typing import Any, ClassVar

from megatron_opdv.errors import UserError
from megatron_opdv.models.families import small_models
from megatron_opdv.models.families.base import DecoderSettings, Family, require_setting
from megatron_opdv.models.families.small_models import Size
from megatron_opdv.models.layers.rotary import Rope

_SLIDING = "sliding_attention"
_FULL = "full_attention"


class Gemma(Family):
    """Layers with four norms, of which most have a sliding window and the others a RoPE of their own."""

    turn_end_token: ClassVar[str]
    hf_text_prefix = "model.language_model"
    hf_layer_norms: ClassVar[dict[str, str]] = {
        "input_layernorm": "input_layernorm",
        "post_self_attn_layernorm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }

    def check_config(self) -> None:
        """Refuse other activations, biases, and types of layer or RoPE that no Gemma has."""
        text = self.text
        require_setting("hidden_activation", text.hidden_activation, ["gelu_pytorch_tanh"])
        require_setting("attention_bias", text.attention_bias, [False])
        for layer_type in dict.fromkeys(text.layer_types):
            require_setting("a layer of the type", layer_type, [_SLIDING, _FULL])
            rope_type = text.rope_parameters[layer_type]["rope_type"]
            require_setting("rope_type", rope_type, ["default", "linear", "proportional"])
        if _SLIDING in text.layer_types and (text.sliding_window or 0) < 2:
            raise UserError(f"--hf-model: its sliding_window must be 2 or more, not {text.sliding_window}.")

    @property
    def decoder_settings(self) -> DecoderSettings:
        """Norms after attention and the MLP too, scaled embeddings, and any cap on logits."""
        return DecoderSettings(
            norm_eps=self.text.rms_norm_eps,
            activation=self.text.hidden_activation,
            post_norms=True,
            embedding_scale=math.sqrt(self.text.hidden_size),
            logit_cap=self.text.final_logit_softcapping,
        )

    def projector_activation_elements(self) -> float:
        """Return the activation elements that a trained projector saves per visual token.

        The encoder has already averaged a token's patches, so their number is no factor.
        """
        return 4 * self.vision.hidden_size

    def window(self, layer: int) -> int | None:
        """Return the sliding window of the layer with this index, or None if it sees every earlier token."""
        return self.text.sliding_window if self.text.layer_types[layer] == _SLIDING else None

    def rope(self, layer: int, head_dim: int) -> Rope:
        """Return the rotary embedding of the layer with this index, whose heads are `head_dim` wide.

        "linear" RoPE divides positions by the config's factor. "proportional" RoPE also rotates only the
        first `partial_rotary_factor` of the channel pairs.
        """
        parameters = self.text.rope_parameters[self.text.layer_types[layer]]
        theta = parameters["rope_theta"]
        if parameters["rope_type"] == "default":
            return Rope(theta, head_dim)
        moving_pairs = None
        if parameters["rope_type"] == "proportional":
            moving_pairs = int(parameters.get("partial_rotary_factor", 1.0) * head_dim // 2)
        divisor = parameters.get("factor", 1.0)
        return Rope(theta, head_dim, position_divisor=divisor, moving_pairs=moving_pairs)

    @classmethod
    def small_tokenizer(cls, marks: dict[str, str]) -> Any:
        """Return a small model's tokenizer, given its placeholders by the names that its processor reads.

        As in the real models, the tokenizer's end token is not the one that ends a turn.
        """
        special_tokens = [cls.turn_end_token, *marks.values()]
        return small_models.byte_tokenizer("<eos>", special_tokens, extra_special_tokens=marks)


def small_text_config(size: Size, tokenizer: Any) -> dict[str, Any]:
    """Return the text config's fields for a tiny random Gemma, as tests and benchmarks use.

    `size` gives its dimensions, with an even number of layers. Layers use sliding attention, but for the last
    of each half, which uses full attention. So each of two pipeline stages has both kinds.
    """
    layer_types = []
    for later_layers in reversed(range(size.layers)):
        layer_types.append(_SLIDING if later_layers % (size.layers // 2) else _FULL)
    return {
        **small_models.text_config(size),
        "layer_types": layer_types,
        "sliding_window": size.window,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
