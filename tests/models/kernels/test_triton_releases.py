"""The releases of Triton with which flash-linear-attention's gradients are wrong."""

import pytest
import torch

from megatron_opdv.models.kernels import delta_rule


@pytest.mark.parametrize(
    ("version", "major", "refused"),
    [
        ("3.3.1", 9, False),
        ("3.4.0", 9, True),
        ("3.7.0+git1", 9, True),
        ("3.7.1", 9, False),
        ("3.6.0", 8, False),
    ],
)
def test_tritons_whose_backward_is_wrong_are_refused(monkeypatch, version, major, refused):
    assert delta_rule.fla_kernel()
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert bool(delta_rule.triton_fault(torch.device("cuda"))) == refused
