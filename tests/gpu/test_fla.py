"""flash-linear-attention's real kernels, under Triton's interpreter, against our PyTorch form."""

import os
import sys

from tests.processes import run


def errors():
    import torch
    import triton.language as tl
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    from megatron_opdv.models.kernels import delta_rule
    from megatron_opdv.models.kernels.segments import Segments

    Autotuner._bench = lambda *_, **__: [0.0] * 3  # there is no GPU to time on, so the first setting wins
    # Compiled, a loop's counter is a tensor and can be cast. The interpreter's is a Python int.
    vars(chunk_delta_h)["range"] = lambda *ends: (tl.full((), i, tl.int32) for i in range(*ends))
    torch.manual_seed(0)
    segments = Segments([70, 9], [[66, 1], [5]], torch.device("cpu"))
    n = segments.all.total
    inputs = [torch.randn(n, 1, 32), torch.randn(n, 1, 32), torch.randn(n, 2, 32)]
    inputs = [each.requires_grad_() for each in (*inputs, -torch.rand(n, 2) / 20, torch.rand(n, 2))]
    upstream = torch.randn(n, 2, 32)
    upstream[:70] = 0  # so the first prompt's gradients come through its forked state alone

    def results():
        out = delta_rule.forked_delta_rule(*inputs, segments)
        return [each.detach() for each in (out, *torch.autograd.grad(out, inputs, upstream))]

    ours = results()
    delta_rule._chunked = delta_rule._fused
    pairs = list(zip(results(), ours, strict=True))
    pairs += [(got[:70], wanted[:70]) for got, wanted in pairs[2:]]

    # Two tokens of three sequences, each from a state of its own.
    plain_state = torch.randn(3, 2, 32, 32)
    fused_state = plain_state.clone()
    for rows in slice(0, 3), slice(3, 6):
        token = [each.detach()[rows] for each in inputs]
        pairs.append((delta_rule.fused_step(fused_state, *token), delta_rule.plain_step(plain_state, *token)))
    pairs.append((fused_state, plain_state))
    return [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]


def test_outputs_forked_states_and_gradients_agree():
    done = run([sys.executable, "-m", "tests.gpu.test_fla"], env=os.environ | {"TRITON_INTERPRET": "1"})
    found = [float(error) for error in done.stdout.split()]
    print(f"largest relative error {max(found):.1e}")
    assert len(found) == 13 and all(0 < error < 1e-5 for error in found)


if __name__ == "__main__":
    print(*errors())
