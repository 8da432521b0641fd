"""The weight's gradient under Megatron's real DDP, on two data-parallel ranks."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_opdv.loss import policy_loss
from megatron_opdv.verify.loss_accuracy import Case, draw_inputs


def test_a_scaled_loss_is_refused():
    hidden, weight, _, _, weights, ids = draw_inputs(Case())
    weight.requires_grad_().main_grad = torch.zeros_like(weight)
    with torch.no_grad():
        policy_loss(hidden, weight, ids, weights, accumulate_main_grad=True)
    assert not weight.main_grad.any()
    with pytest.raises(RuntimeError, match="scale token_weights, not the loss"):
        (policy_loss(hidden, weight, ids, weights, accumulate_main_grad=True).loss / 2).backward()


def test_main_grad_under_megatron_ddp(tmp_path):
    command = [sys.executable, "-m", "tests.loss.test_main_grad", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)


class Model(torch.nn.Module):
    """An embedding and an output layer, which share their weight if `tied`."""

    def __init__(self, tied):
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.randn(64, 8))
        self.head = self.embedding if tied else torch.nn.Parameter(torch.randn(64, 8))
        self.head.zero_out_wgrad = tied

    def forward(self, ids, weights):
        hidden = torch.nn.functional.embedding(ids, self.embedding)
        return policy_loss(hidden, self.head, ids.roll(1), weights, accumulate_main_grad=True).loss


def work(rank, folder):
    """As one of two ranks, compare `main_grad` after two micro-batches with plain autograd in float64."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    parallel_state.initialize_model_parallel()
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    for tied, overlap, dtype in product((False, True), (False, True), (torch.float32, torch.bfloat16)):
        torch.manual_seed(0)
        model = Model(tied).to(dtype)
        plain = copy.deepcopy(model).double()
        options = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=overlap)
        ddp = DistributedDataParallel(config, options, model)
        for _ in range(2):
            ids = torch.randint(64, (2, 2, 6))  # rank, micro-batch, token
            weights = torch.rand(2, 2, 6)
            weights[1, 1] = 0  # the micro-batch that starts the reduction has no trusted token
            ddp.zero_grad_buffer()
            for batch in range(2):
                with nullcontext() if batch else ddp.no_sync():
                    ddp(ids[rank, batch], weights[rank, batch]).backward()
            ddp.finish_grad_sync()

            log_p = (plain.embedding[ids] @ plain.head.T).log_softmax(-1)
            targets = ids.roll(1, -1)
            logprobs = log_p.gather(-1, targets[..., None])[..., 0]
            loss = -(logprobs * weights).sum() / 2
            gradients = torch.autograd.grad(loss, [*plain.parameters()])
            for parameter, wanted in zip(model.parameters(), gradients, strict=True):
                error = (parameter.main_grad - wanted).norm() / wanted.norm()
                assert error < max(1e-5, torch.finfo(dtype).eps), (tied, overlap, dtype, error)
            assert model.head.grad is None and model.head.grad_added_to_main_grad
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    from megatron_opdv.distributed.device import prepare

    torch.set_num_threads(1)
    prepare()
    torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, start_method="fork")
