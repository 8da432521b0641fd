"""`tokens_per_second` and `mfu`, against PyTorch's own count of the step's matrix products."""

import json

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
from megatron_opdv.training.planning.arguments import parse_settings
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
    """PyTorch's count, and what the run's own MFU implies."""
    (folder / "count.py").write_text(COUNTER)
    commands = [[*case.flags(folder / f"{ranks}-{i}"), *more] for i, (case, *more) in enumerate(commands)]
    output = Forked(json.dumps(commands), ranks=ranks, script=folder / "count.py").ends()
    steps = [lines(folder / f"{ranks}-{i}/metrics.jsonl")[0] for i in range(len(commands))]
    for step in steps:
        fed = step["tokens/student"] + step["tokens/teacher"]
        assert step["tokens_per_second"] == pytest.approx(fed / step["time/step"])
    theirs = [int(line[6:]) for line in output.splitlines() if line.startswith("flops ")]
    return theirs, [step["mfu"] * step["time/step"] * ranks * 1e9 for step in steps]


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


def test_the_log_line_has_them_and_an_unknown_peak_is_null(flags, tmp_path):
    assert " tokens/s " in Forked("train", *flags(tmp_path, "--train-iters=1")).ends()
    assert lines(tmp_path / "metrics.jsonl")[0]["mfu"] is None or torch.cuda.is_available()


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12), ("NVIDIA A100-SXM4-80GB", 312e12),
     ("NVIDIA L40", None), ("NVIDIA RTX A1000", None), ("NVIDIA GeForce RTX 4090 Laptop GPU", None)],
)  # fmt: skip
def test_peaks(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda"), bf16=True) == peak
    assert peak_flops(torch.device("cuda"), bf16=False) is None
