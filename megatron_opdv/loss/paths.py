"""Chooses between the CUDA kernels and PyTorch."""

import torch

from megatron_opdv.loss.steps import Steps


def steps_for(device: torch.device) -> Steps:
    return Steps()


def describe_path(device: torch.device | str) -> str:
    return "chunked PyTorch"
