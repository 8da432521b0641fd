"""The MLP activations that we can train."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional


def tanh_gelu(x: Tensor) -> Tensor:
    """Return GELU of `x`, by its tanh approximation."""
    return functional.gelu(x, approximate="tanh")


# From the name in a Hugging Face config to the `activation_func` of Megatron's config.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": tanh_gelu,
}
