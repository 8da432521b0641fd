"""For `--worker-extension-cls`: the CPU backend of vLLM packs experts when it loads, but not at a reload."""

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

process = UnquantizedFusedMoEMethod.process_weights_after_loading


def process_and_repack(self, layer):
    reloading = self.moe_kernel is not None
    process(self, layer)
    if reloading:
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


UnquantizedFusedMoEMethod.process_weights_after_loading = process_and_repack


class Extension:
    """Importing it is all that is needed."""
