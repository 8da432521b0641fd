"""Has Megatron's local linear layers add their weight gradients straight into the float32 buffer.

Otherwise each gradient is written in the weight's own type, read again, and added. Megatron leaves the direct
way to an extension of Apex, which needs a long build. One call of `torch.addmm` does the same.
"""

from types import SimpleNamespace

from megatron.core.tensor_parallel import layers
from torch import Tensor, nn

from megatron_opdv.loss.products import accumulate_product


def accumulate_weight_gradients(model: nn.Module) -> None:
    """Turn it on for the linear layers of `model`, whose trained weights must have a `main_grad`."""
    if not hasattr(layers, "fused_weight_gradient_mlp_cuda"):
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    for module in model.modules():
        if isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
            module.gradient_accumulation_fusion = True


def _add_weight_gradient(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
    accumulate_product(main_grad, output_grad.flatten(0, -2).T, inputs.flatten(0, -2))
