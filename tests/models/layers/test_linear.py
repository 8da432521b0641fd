"""A converter may replace every linear layer, and adapters then go on what it made."""

import torch
from torch import nn

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.lora.spec import Lora
from megatron_opdv.models.lora.targets import is_adapter, linear_modules
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import load_weights


class WideLinear(nn.Module):
    """Takes the place of one of Megatron's linear layers, with its weight stored in another dtype."""

    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(linear.weight.double())
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x @ self.weight.T.to(x.dtype), None


class WidenDecoder:
    def convert(self, linear, rule):
        return WideLinear(linear) if rule.name.startswith("decoder.") else linear


def hidden_states(model):
    """Return the model's output for a short prompt with no image, and one response."""
    token_ids = torch.arange(9)
    segments = Segments([5], [[4]], model.device)
    return model(token_ids, token_ids.expand(3, -1), segments, token_ids[:0], None)


@torch.no_grad()
def test_adapters_go_on_replaced_layers_and_no_name_changes(tiny_model, dims):
    source = find_model(tiny_model("qwen3_5"))
    family = family_of(source.config)
    lora = Lora(rank=2, alpha=2, modules=tuple(linear_modules(family.rules(1).values(), "decoder")))
    plain = VisionLanguageModel(family, Layout(), dims, lora)
    converted = VisionLanguageModel(family, Layout(), dims, lora, converters=[WidenDecoder()])
    assert dict(converted.named_parameters()).keys() == dict(plain.named_parameters()).keys()

    load_weights(plain, source)
    load_weights(converted, source)
    before = hidden_states(converted)
    replaced = [module for module in converted.modules() if isinstance(module, WideLinear)]
    assert [module.calls for module in replaced] == [1] * 4 * len(family.layers)

    for model in (plain, converted):
        for rule, parameter in model.mapped_parameters():
            if is_adapter(rule):
                parameter += 0.05
    after = hidden_states(converted)
    assert not torch.allclose(after, before, atol=1e-2)
    torch.testing.assert_close(after, hidden_states(plain), rtol=1e-4, atol=1e-4)
