"""Has Megatron's local linear layers add their weight gradients straight into the float32 buffer.

Otherwise each gradient is written in the weight's own type, read again, and added. Megatron leaves the direct
way to an extension of Apex, which needs a long build. One call of `torch.addmm` does the same.
"""

from types import SimpleNamespace

from megatron.core.tensor_parallel import layers
from torch import Tensor, nn

from megatron_opdv.loss.products import accumulate_product


def accumulate_weight_gradients(model: nn.Module) -> None:
    """Make the parallel linear layers of `model` add each weight's gradient straight into its `main_grad`.

    Every trained weight must have that buffer, which Megatron's DDP gives it.
    """
    if not hasattr(layers, "fused_weight_gradient_mlp_cuda"):
        # Apex is not installed, so give Megatron our function under the name of Apex's extension.
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    for module in model.modules():
        if isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
            module.gradient_accumulation_fusion = True


def _add_weight_gradient(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
    """Add a weight's gradient to `main_grad`, [outputs, inputs], in place of Apex's kernel.

    `inputs` is the layer's input, [..., inputs], and `output_grad` its output's gradient, [..., outputs].
    """
    inputs_by_token = inputs.flatten(0, -2)
    grad_by_token = output_grad.flatten(0, -2)
    accumulate_product(main_grad, grad_by_token.T, inputs_by_token)
