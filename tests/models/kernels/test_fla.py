"""flash-linear-attention's real kernels, under Triton's interpreter, against our PyTorch form."""

import os
import sys

from tests.processes import run


def relative_errors():
    """Return the error of each result of the two kernels. It needs TRITON_INTERPRET=1 from the start."""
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
    first_prompt = 70
    segments = Segments([first_prompt, 9], [[66, 1], [5]], torch.device("cpu"))
    tokens = segments.all.total
    q = torch.randn(tokens, 1, 32)
    k = torch.randn(tokens, 1, 32)
    v = torch.randn(tokens, 2, 32)
    g = -torch.rand(tokens, 2) / 20
    beta = torch.rand(tokens, 2)
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, g, beta)]
    upstream = torch.randn(tokens, 2, 32)
    upstream[:first_prompt] = 0  # so the first prompt's gradients come through its forked state alone

    def output_and_gradients():
        out = delta_rule.forked_delta_rule(*inputs, segments)
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream)]

    ours = output_and_gradients()
    delta_rule.chunked_delta_rule = delta_rule.fla_delta_rule
    pairs = list(zip(output_and_gradients(), ours, strict=True))
    # The first prompt's own gradients of k, v, g and β. Its queries have none.
    pairs += [(got[:first_prompt], wanted[:first_prompt]) for got, wanted in pairs[2:]]

    # Two tokens of three sequences, each from a state of its own.
    plain_state = torch.randn(3, 2, 32, 32)
    fla_state = plain_state.clone()
    for rows in slice(0, 3), slice(3, 6):
        step_inputs = [tensor.detach()[rows] for tensor in inputs]
        got = delta_rule.fla_step(fla_state, *step_inputs)
        wanted = delta_rule.plain_step(plain_state, *step_inputs)
        pairs.append((got, wanted))
    pairs.append((fla_state, plain_state))
    return [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]


def test_outputs_forked_states_and_gradients_agree():
    command = [sys.executable, "-m", "tests.models.kernels.test_fla"]
    done = run(command, env=os.environ | {"TRITON_INTERPRET": "1"})
    found = [float(error) for error in done.stdout.split()]
    print(f"largest relative error {max(found):.1e}")
    assert len(found) == 13 and all(0 < error < 1e-5 for error in found)


if __name__ == "__main__":
    print(*relative_errors())
