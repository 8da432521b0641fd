"""The sizes of a model's experts, for Megatron and for the weight map.

The weight map is a list of `Rule`s, which say which Hugging Face tensors (`Part`s) each parameter holds.
"""

from dataclasses import dataclass
from typing import Any

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.weight_map import Part, Rule, gated_mlp_rules, replicated_rule


@dataclass(frozen=True)
class ExpertSizes:
    """A mixture-of-experts model's sizes, which are the same in each layer that has experts."""

    count: int  # of the routed experts in one layer
    chosen: int  # how many of them each token takes
    hidden: int  # the width of an expert's input and output
    width: int  # an expert's intermediate size
    shared_width: int  # that of the expert that every token takes; 0 if there is none
    layers: frozenset[int]  # the indices of the layers that have experts

    def megatron_options(self, layout: Layout) -> dict[str, Any]:
        """Return the fields of Megatron's TransformerConfig that describe the experts and their ranks."""
        return {
            "num_moe_experts": self.count,
            "moe_router_topk": self.chosen,
            "moe_ffn_hidden_size": self.width,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
            "moe_shared_expert_gate": self.shared_width > 0,
            "moe_router_dtype": "fp32",
            "moe_token_dispatcher_type": "alltoall",
            "moe_permute_fusion": layout.transformer_engine,
            "expert_model_parallel_size": layout.expert_model_parallel_size,
            "expert_tensor_parallel_size": 1,
        }

    def rules(self, name: str, hf_name: str) -> list[Rule]:
        """Return the weight map of a layer's router and experts, given its MLP's name here and in files."""
        gate_up = Part(f"{hf_name}.experts.gate_up_proj", (self.count, 2 * self.width, self.hidden))
        down = Part(f"{hf_name}.experts.down_proj", (self.count, self.hidden, self.width))
        rules = [
            replicated_rule(f"{name}.router.weight", f"{hf_name}.gate.weight", (self.count, self.hidden)),
            Rule(f"{name}.experts.gate_up", (gate_up,), dim=0),
            Rule(f"{name}.experts.down", (down,), dim=0),
        ]
        if self.shared_width:
            shared = f"{name}.shared_experts"
            hf_shared = f"{hf_name}.shared_expert"
            rules += gated_mlp_rules(shared, hf_shared, self.hidden, self.shared_width)
            rules.append(
                replicated_rule(f"{shared}.gate_weight", f"{hf_shared}_gate.weight", (1, self.hidden))
            )
        return rules
