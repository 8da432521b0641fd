"""What a config says of its experts, for Megatron and for the weight map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.weight_map import Part, Rule, gated_mlp, whole


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    chosen: int  # by each token
    hidden: int
    width: int
    shared_width: int  # of the expert that every token takes; 0 if there is none
    layers: frozenset[int]

    @staticmethod
    def of(text: Any) -> "ExpertSizes | None":
        dense, step = getattr(text, "mlp_only_layers", ()), getattr(text, "decoder_sparse_step", 1)
        layers = frozenset(range(step - 1, text.num_hidden_layers, step)).difference(dense)
        if not (getattr(text, "num_experts", 0) and layers):
            return None
        widths = text.moe_intermediate_size, getattr(text, "shared_expert_intermediate_size", 0)
        return ExpertSizes(text.num_experts, text.num_experts_per_tok, text.hidden_size, *widths, layers)

    def options(self, layout: Layout) -> dict[str, Any]:
        """For Megatron's TransformerConfig."""
        return {
            "num_moe_experts": self.count,
            "moe_router_topk": self.chosen,
            "moe_ffn_hidden_size": self.width,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
            "moe_shared_expert_gate": bool(self.shared_width),
            "moe_router_dtype": "fp32",
            "moe_token_dispatcher_type": "alltoall",
            "moe_permute_fusion": layout.transformer_engine,
            "expert_model_parallel_size": layout.expert_model_parallel_size,
            "expert_tensor_parallel_size": 1,
        }

    def rules(self, ours: str, theirs: str) -> Iterator[Rule]:
        count, hidden, width = self.count, self.hidden, self.width
        yield whole(f"{ours}.router.weight", f"{theirs}.gate.weight", count, hidden)
        for name, shape in ("gate_up", (count, 2 * width, hidden)), ("down", (count, hidden, width)):
            yield Rule(f"{ours}.experts.{name}", (Part(f"{theirs}.experts.{name}_proj", shape),), dim=0)
        if self.shared_width:
            ours, theirs = f"{ours}.shared_experts", f"{theirs}.shared_expert"
            yield from gated_mlp(ours, theirs, hidden, self.shared_width)
            yield whole(f"{ours}.gate_weight", f"{theirs}_gate.weight", 1, hidden)
