"""Weight maps that families' encoders share.

A weight map has a `Rule` for each of our parameters, which says which Hugging Face tensors (`Part`s) it
holds and how tensor ranks shard it.
"""

from collections.abc import Container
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


def siglip_rules(vision: Any, hf_encoder: str) -> list[Rule]:
    """Return the weight map of a SmolVlmEncoder, given SigLIP's config and its name in transformers."""
    hidden = vision.hidden_size
    hf_patches = f"{hf_encoder}.embeddings.patch_embedding"
    hf_positions = f"{hf_encoder}.embeddings.position_embedding.weight"
    kernel_shape = (hidden, vision.num_channels, vision.patch_size, vision.patch_size)
    num_positions = (vision.image_size // vision.patch_size) ** 2
    rules = [
        replicated_rule("encoder.patch_embedding.weight", f"{hf_patches}.weight", kernel_shape),
        replicated_rule("encoder.patch_embedding.bias", f"{hf_patches}.bias", (hidden,)),
        replicated_rule(
            "encoder.position_embedding.weight", hf_positions, (num_positions, hidden), role="lookup"
        ),
    ]
    for layer in range(vision.num_hidden_layers):
        rules += vision_layer_rules(
            vision, layer, _siglip_layer(f"{hf_encoder}.encoder.layers.{layer}", hidden)
        )
    rules += norm_rules("encoder.block.final_layernorm", f"{hf_encoder}.post_layernorm", hidden, bias=True)
    return rules


def _siglip_layer(hf_name: str, hidden_size: int) -> HfVisionLayer:
    """Return where the modules of the SigLIP layer `hf_name` lie in Hugging Face's files."""
    shape = (hidden_size, hidden_size)
    return HfVisionLayer(
        input_norm=f"{hf_name}.layer_norm1",
        qkv=[Part(f"{hf_name}.self_attn.{module}", shape) for module in ("q_proj", "k_proj", "v_proj")],
        attention_output=f"{hf_name}.self_attn.out_proj",
        pre_mlp_norm=f"{hf_name}.layer_norm2",
        fc1=f"{hf_name}.mlp.fc1",
        fc2=f"{hf_name}.mlp.fc2",
    )


def buffers_as_parameters[Module: nn.Module](module: Module) -> Module:
    """Turn the buffers that a module's files hold into frozen parameters, so that a weight map loads them."""
    stored = module.state_dict()
    for name, buffer in list(module.named_buffers()):
        if name in stored:
            owner_name, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner_name), attribute, nn.Parameter(buffer, requires_grad=False))
    return module


def replicated_module_rules(
    module: nn.Module, name: str, hf_name: str, lookups: Container[str] = ()
) -> list[Rule]:
    """Return the weight map of one of transformers' own modules, which every rank holds whole.

    Args:
        module: A copy of it, best on the meta device. Its frozen parameters are constants.
        name: Its name in our model, such as "encoder.model" or "projector".
        hf_name: Its name in Hugging Face's files.
        lookups: The names of its parameters that are only indexed, besides those of embeddings.
    """
    rules = []
    for parameter_name, parameter in module.named_parameters():
        owner_name, _, attribute = parameter_name.rpartition(".")
        owner = module.get_submodule(owner_name)
        role: Role = "other"
        if not parameter.requires_grad:
            role = "constant"
        elif isinstance(owner, nn.Linear) and attribute == "weight":
            role = "linear"
        elif isinstance(owner, nn.Embedding) or parameter_name in lookups:
            role = "lookup"
        shape = tuple(parameter.shape)
        rules.append(replicated_rule(f"{name}.{parameter_name}", f"{hf_name}.{parameter_name}", shape, role))
    return rules
