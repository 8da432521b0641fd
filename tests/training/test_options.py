"""Views, plug-ins, validation and the loss's flags, through the trainer."""

import pytest
import torch
from PIL import Image

from megatron_opdv.verify.parity import FLAGS, PLAIN_OPTIONS, awkward_case
from megatron_opdv.verify.plain import PlainTrainer
from tests.data.samples import write_jsonl
from tests.processes import ROOT, Forked, lines

PLUGIN = "--plugin", ROOT / "examples/plugin.py"


def first_step(folder):
    """A run's metrics and rollouts of step 1."""
    return lines(folder / "metrics.jsonl")[0], lines(folder / "rollouts/step_000001.jsonl")


def test_each_view_changes_what_the_teacher_reads(flags, tmp_path):
    views = [
        "negative-view=mask",
        "negative-view=blur",
        "negative-view=prune",
        "negative-view=none",
        "positive-view=repeat",
    ]
    for view in views:
        Forked("train", *flags(tmp_path / view, f"--{view}", "--train-iters=1")).ends()
    mask, blur, prune, none, repeat = (first_step(tmp_path / view)[0] for view in views)
    assert len({each["loss"] for each in (mask, blur, prune, none, repeat)}) == 5
    # Each of the two crops has 20 visual tokens, between two marks.
    assert [mask["tokens/teacher"] - each["tokens/teacher"] for each in (blur, prune, none)] == [
        0,
        2 * 6,
        2 * 22,
    ]
    assert repeat["tokens/teacher"] > mask["tokens/teacher"]


def test_the_example_plugin(flags, tmp_path):
    Forked(
        "train",
        *flags(tmp_path / "a", *PLUGIN, "--method=hard-trust", "--negative-view=grey", "--train-iters=1"),
    ).ends()
    metrics, records = first_step(tmp_path / "a")
    assert metrics["loss"] > 0
    assert all(each["weights"] == [float(margin > 0) for margin in each["margins"]] for each in records)
    Forked(
        "train", *flags(tmp_path / "b", *PLUGIN, "--method=grpo", "--reward=brevity", "--train-iters=1")
    ).ends()
    metrics, records = first_step(tmp_path / "b")
    rewards = torch.tensor([1 / (1 + len(each["text"])) for each in records[:8]])
    assert [each["weights"][0] for each in records[:8]] == pytest.approx(
        (rewards - rewards.mean()).tolist(), abs=1e-7
    )
    assert metrics["tokens/teacher"] == 0 and metrics["grad_norm"] > 0


def test_validation_follows_what_sft_teaches(flags, rows, tmp_path):
    # The same images but for one pixel, as the trainer scores no copy of one that it trains on.
    records = lines(rows)
    for record in records:
        image = Image.open(record["images"][0])
        image.putpixel((0, 0), (0, 0, 0))
        record["images"] = [str(tmp_path / f"{record['answer']}.png")]
        image.save(record["images"][0])
    more = (
        "--method=sft",
        "--valid-data-path",
        write_jsonl(tmp_path / "held_out.jsonl", records),
        "--eval-interval=15",
        "--train-iters=40",
        "--global-batch-size=5",
    )
    Forked("train", *flags(tmp_path, *more, "--save-interval=99")).ends()
    scored = {
        each["step"]: each["eval/accuracy"]
        for each in lines(tmp_path / "metrics.jsonl")
        if "eval/accuracy" in each
    }
    assert list(scored) == [15, 30, 40] and scored[40] == 1
    assert [each["text"] for each in lines(tmp_path / "validation/step_000040.jsonl")] == list("01234")
    assert not any(each["exact"] for each in lines(tmp_path / "validation/step_000000.jsonl"))


@pytest.mark.parametrize(("top_k", "alpha"), [(3, 0.0), (1000, 0.3)])
def test_top_k_and_alpha_reach_the_loss(tiny_model, tmp_path, top_k, alpha):
    case = awkward_case(tmp_path / "data", tiny_model("qwen3_vl"))
    options = f"--distill-top-k={top_k}", f"--jsd-alpha={alpha}", "--teacher-ema-rate=0.5"
    Forked("train", *case.flags(tmp_path / "run"), *FLAGS, *options).ends()
    plain = PlainTrainer(case.model, case.data, **PLAIN_OPTIONS)
    plain.top_k, plain.alpha, plain.ema_rate = min(top_k, 330), alpha, 0.5
    got = [each["loss"] for each in lines(tmp_path / "run/metrics.jsonl")]
    assert got == pytest.approx([plain.step(step)[0] for step in case.steps], rel=1e-4)


def test_weights_and_biases(flags, tmp_path):
    (tmp_path / "offline.py").write_text(
        "import os; os.environ.update(WANDB_MODE='offline', WANDB_ERROR_REPORTING='false')"
    )
    Forked(
        "train",
        *flags(
            tmp_path / "run", "--plugin", tmp_path / "offline.py", "--wandb-project=demo", "--train-iters=2"
        ),
    ).ends()
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"trust_fraction" in log.read_bytes()
