"""What a model in 4 bits holds."""

import weakref

import torch

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model
from megatron_opdv.models.layers.four_bit import FourBitConverter, FourBitLinear
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import is_adapter, linear_modules
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import load_weights
from tests.models.layers.test_linear import hidden_states


def test_no_dequantised_weight_is_kept_for_the_backward_pass(tiny_model, dims, monkeypatch):
    source = find_model(tiny_model("qwen3_vl"))
    family = family_of(source.config)
    lora = Lora(rank=2, alpha=2, modules=tuple(linear_modules(family.rules(1).values(), "decoder")))
    model = VisionLanguageModel(family, Layout(), dims, lora, [FourBitConverter()])
    load_weights(model, source)
    for rule, parameter in model.mapped_parameters():
        parameter.requires_grad_(is_adapter(rule))

    storages = []
    dequantised = FourBitLinear.dequantised

    def watched(layer):
        assert all(storage() is None for storage in storages)
        dense = dequantised(layer)
        storages.append(weakref.ref(dense.untyped_storage()))
        return dense

    monkeypatch.setattr(FourBitLinear, "dequantised", watched)
    hidden = hidden_states(model)
    linear_layers = 4 * len(family.layers)
    assert [storage() for storage in storages] == [None] * linear_layers
    hidden.sum().backward()
    assert [storage() for storage in storages] == [None] * 2 * linear_layers

    layers = [module for module in model.modules() if isinstance(module, FourBitLinear)]
    stored_bits = 8 * sum(layer.weight.nbytes + layer.scales.nbytes for layer in layers)
    assert stored_bits == 4.5 * sum(layer.dense_shape.numel() for layer in layers)
    assert all(layer.weight.dtype == torch.uint8 for layer in layers)
