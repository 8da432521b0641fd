"""The unified Gemma 4 model, 12B, whose language model takes large patches with no encoder between."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families import small_gemma4
from megatron_opdv.models.families.gemma4 import Gemma4
from megatron_opdv.models.families.small_models import Size
from megatron_opdv.models.families.vision_rules import replicated_module_rules
from megatron_opdv.models.precision import params_dtype
from megatron_opdv.models.weight_map import Rule

if TYPE_CHECKING:
    from megatron_opdv.models.encoders.base import Encoder

_HF_EMBEDDER = "model.embed_vision"


class Gemma4Unified(Gemma4):
    """Gemma 4's language model after an embedder of patches, which counts as its encoder."""

    name = "gemma4_unified"
    bench_shape = Gemma4.bench_shape._replace(
        size=replace(Gemma4.bench_shape.size, vision_hidden=256, window=1024)
    )
    hf_projector = f"{_HF_EMBEDDER}.multimodal_embedder.embedding_projection"
    hf_renamed_prefixes: ClassVar[dict[str, str]] = {
        "model.vision_embedder.": f"{_HF_EMBEDDER}.",
        f"{_HF_EMBEDDER}.embedding_projection.": f"{hf_projector}.",
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # The sizes by which FLOPs and memory are counted: those of an encoder with no layers.
        self.vision = SimpleNamespace(
            hidden_size=config.vision_config.mm_embed_dim, intermediate_size=0, num_hidden_layers=0
        )

    def build_encoder(self, layout: Layout) -> Encoder:
        """Build the embedder of patches, whole on each rank."""
        from megatron_opdv.models.encoders.gemma4 import PatchEmbedder

        return PatchEmbedder(self.config.vision_config, params_dtype(layout))

    @cached_property
    def encoder_rules(self) -> list[Rule]:
        """The weight map of the embedder of patches."""
        with torch.device("meta"):
            embedder = self.build_encoder(Layout())
        return replicated_module_rules(embedder, "encoder", _HF_EMBEDDER, lookups=["pos_embedding"])

    @property
    def patches_per_token(self) -> int:
        """One, as the processor has joined the patches of a token already."""
        return 1

    def encoder_layer_activation_elements(self, layout: Layout) -> float:
        """Return the elements per patch that the memory estimate counts for the embedder's temporaries.

        The embedder has no layers, so no layer saves these for a backward pass.
        """
        return 4 * self.vision.hidden_size

    @classmethod
    def vllm_name(cls, name: str) -> str:
        """Return a tensor's name for vLLM, given its name in transformers' model.

        vLLM knows only the names of the published files, so this undoes `hf_renamed_prefixes`.
        """
        if name.startswith(cls.hf_projector):
            return name.replace(".multimodal_embedder.", ".")
        return name.replace(_HF_EMBEDDER, "model.vision_embedder")

    @property
    def _input_width(self) -> int:
        """The width of a per-layer embedding: 0, as this model has none."""
        return 0

    @classmethod
    def small_model(cls, size: Size) -> tuple[Any, Any]:
        """Return a small config and processor like the 12B's: no per-layer embeddings, and no shared keys."""
        tokenizer = cls.small_tokenizer(small_gemma4.MARKS)
        return small_gemma4.unified(size, tokenizer, cls.turn_end_token)
