"""Weight maps that families' encoders share."""

from typing import Any, NamedTuple

from torch import nn

from megatron_opdv.models.weight_map import (
    Part,
    Role,
    Rule,
    column_linear_rules,
    norm_rules,
    replicated_rule,
    row_linear_rules,
)


class HfVisionLayer(NamedTuple):
    """Where the modules of one encoder layer lie in Hugging Face's files."""

    input_norm: str
    qkv: list[Part]  # the rows of queries, keys and values
    attention_output: str
    pre_mlp_norm: str
    fc1: str
    fc2: str


def vision_layer_rules(vision: Any, layer: int, hf: HfVisionLayer) -> list[Rule]:
    """Return the weight map of one layer of a MegatronEncoder.

    Args:
        vision: The Hugging Face vision config.
        layer: The layer's index.
        hf: The names of its modules in Hugging Face's files.
    """
    name = f"encoder.block.layers.{layer}"
    attention = f"{name}.self_attention"
    hidden = vision.hidden_size
    mlp_width = vision.intermediate_size
    return [
        *norm_rules(f"{name}.input_layernorm", hf.input_norm, hidden, bias=True),
        *column_linear_rules(f"{attention}.linear_qkv", hf.qkv, vision.num_attention_heads, bias=True),
        *row_linear_rules(f"{attention}.linear_proj", hf.attention_output, hidden, hidden, bias=True),
        *norm_rules(f"{name}.pre_mlp_layernorm", hf.pre_mlp_norm, hidden, bias=True),
        *column_linear_rules(f"{name}.mlp.linear_fc1", [Part(hf.fc1, (mlp_width, hidden))], bias=True),
        *row_linear_rules(f"{name}.mlp.linear_fc2", hf.fc2, hidden, mlp_width, bias=True),
    ]


def replicated_module_rules(module: nn.Module, name: str, hf_name: str) -> list[Rule]:
    """Return the weight map of one of transformers' own modules, which every rank holds whole.

    Args:
        module: A copy of it, best on the meta device.
        name: Its name in our model, such as "encoder.model" or "projector".
        hf_name: Its name in Hugging Face's files.
    """
    rules = []
    for parameter_name, parameter in module.named_parameters():
        owner_name, _, attribute = parameter_name.rpartition(".")
        owner = module.get_submodule(owner_name)
        role: Role = "other"
        if isinstance(owner, nn.Linear) and attribute == "weight":
            role = "linear"
        elif isinstance(owner, nn.Embedding):
            role = "lookup"
        shape = tuple(parameter.shape)
        rules.append(replicated_rule(f"{name}.{parameter_name}", f"{hf_name}.{parameter_name}", shape, role))
    return rules
