"""The doctor's checks of the models' kernels."""

import pytest
import torch

from megatron_opdv.doctor import kernels

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@no_gpu
def test_wrong_kernels_fail_their_rows(monkeypatch):
    cpu = torch.device("cpu")
    right = kernels.segment_attention
    recurrent = kernels.forked_delta_rule
    monkeypatch.setattr(kernels, "_attention_speed", lambda device: "")
    assert kernels._check_attention("", cpu)[0] == kernels._check_delta_rule(cpu)[0] == "ok"
    monkeypatch.setattr(
        kernels, "segment_attention", lambda *inputs, causal, kernel: right(*inputs, not causal)
    )
    monkeypatch.setattr(
        kernels, "forked_delta_rule", lambda q, k, v, g, *more: recurrent(q, k, v, 2 * g, *more)
    )
    assert kernels._check_attention("", cpu)[0] == kernels._check_delta_rule(cpu)[0] == "FAILED"
