"""`tokens_per_second` and `mfu`, against PyTorch's own count of the step's matrix products."""

import json
import re

import pytest
import torch

from megatron_opdv.models.flops import peak_flops
from megatron_opdv.verify.parity import awkward_case
from tests.processes import Forked, lines

COUNTER = """
import json, os, sys
from contextlib import ExitStack, nullcontext
os.environ.update(OPDV_ONEDNN="0", OPDV_PEAK_TFLOPS="0.001")
import torch
from torch.utils.flop_counter import FlopCounterMode
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.planning.plan import plan_run

def forward(q, k, v, dropout=0, causal=False, **_):
    return 4 * q[1] * q[3] * (q[2] * (q[2] + 1) // 2 if causal else q[2] * k[2])
aten = torch.ops.aten
rules = {
    aten._scaled_dot_product_flash_attention_for_cpu: forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward:
        lambda grad, q, k, v, out, lse, *more, **_: 2 * forward(q, k, v, *more),
}
for command in json.loads(sys.argv[1]):
    with ExitStack() as stack:
        trainer = Trainer(*plan_run(parse_settings(command), stack), stack)
        counter = FlopCounterMode(display=False, custom_mapping=rules)
        with nullcontext() if trainer.settings.layout.recompute_granularity else counter:
            trainer.step(1)
        if trainer.world.rank == 0:
            print("flops", counter.get_total_flops(), flush=True)
"""


def counted(folder, commands, ranks):
    """Take one step of each command, a case with more flags.

    Returns:
        PyTorch's count of each step's operations, and the count that each run's own MFU implies.
    """
    (folder / "count.py").write_text(COUNTER)
    runs = [folder / f"{ranks}-{index}" for index in range(len(commands))]
    flags = [[*case.flags(run), *more] for run, (case, *more) in zip(runs, commands, strict=True)]
    output = Forked(json.dumps(flags), ranks=ranks, script=folder / "count.py").ends()
    theirs = [int(count) for count in re.findall(r"^flops (\d+)", output, re.MULTILINE)]
    ours = []
    for run in runs:
        (step,) = lines(run / "metrics.jsonl")
        fed = step["tokens/student"] + step["tokens/teacher"]
        assert step["tokens_per_second"] == pytest.approx(fed / step["time/step"])
        ours.append(step["mfu"] * step["time/step"] * ranks * 1e9)
    return theirs, ours


def test_the_work_counted_is_the_work_done_whatever_the_layout(tiny_model, tmp_path):
    smol, qwen = (awkward_case(tmp_path / name, tiny_model(name)) for name in ("smolvlm", "qwen3_vl"))
    trained = "--vision-encoder=trained"
    commands = [
        [smol],
        [smol, trained],
        [qwen],
        [qwen, trained],
        [qwen, trained, "--recompute-granularity=full"],
    ]
    theirs, ours = counted(tmp_path, commands, 1)
    # Pixels need no gradient, which is the 1%.
    assert ours[:4] == pytest.approx(theirs[:4], rel=0.01)
    assert ours[4] == pytest.approx(ours[3])  # recomputation is not useful work
    layouts = [], ["--tensor-model-parallel-size=2"], ["--pipeline-model-parallel-size=2"]
    assert counted(tmp_path, [[qwen, trained, *each] for each in layouts], 2)[1] == pytest.approx(
        [ours[3]] * 3
    )


@pytest.mark.parametrize("peak_tflops", ["0.001", ""], ids=["given", "unknown"])
def test_the_log_line_shows_the_recorded_figures_and_no_mfu_without_a_peak(flags, tmp_path, peak_tflops):
    """No device has a known peak in float32."""
    command = flags(tmp_path, "--train-iters=1", "--rollouts-per-prompt=2")
    output = Forked("train", *command, environment={"OPDV_PEAK_TFLOPS": peak_tflops}).ends()
    (step,) = lines(tmp_path / "metrics.jsonl")
    assert f" {step['tokens_per_second']:,.0f} tokens/s " in output
    if peak_tflops:
        assert 0 < step["mfu"] < step["mfu/trainer"]
        assert f" mfu {step['mfu']:.1%} " in output
    else:
        assert step["mfu"] is None and step["mfu/trainer"] is None
        assert " mfu " not in output


@pytest.mark.fast
def test_a_card_does_not_get_the_peak_of_one_with_a_similar_name(monkeypatch):
    def peak(name):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        return peak_flops(torch.device("cuda"), bf16=True)

    monkeypatch.delenv("OPDV_PEAK_TFLOPS", raising=False)
    assert peak("NVIDIA H100 PCIe") < peak("NVIDIA H100 80GB HBM3")
    for known, similar in [
        ("NVIDIA L4", "NVIDIA L40"),
        ("NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"),
        ("NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 4090 Laptop GPU"),
    ]:
        assert peak(known) and peak(similar) is None
    assert peak("NVIDIA L4") and peak_flops(torch.device("cuda"), bf16=False) is None
