"""Bad gradients, bad rows and failing ranks."""

import json
import time

import pytest
import torch

from megatron_opdv.checkpoint import folders
from megatron_opdv.verify.parity import read_checkpoint
from tests.processes import Forked, lines, run, torchrun, train_each

PLUGIN = """
import os, torch
from megatron_opdv.methods import OpdV, register_method

@register_method("faulty")
class Faulty(OpdV):
    calls = 0

    def token_weights(self, scores):
        self.calls += 1  # with two replicas and two prompts, the step
        weights = super().token_weights(scores)
        if os.environ.get("RANK", "1") == "1" and self.calls in {steps}:
            {fault}
        return weights
"""


def faulty(folder, steps, fault):
    """Return the flags of a method that runs the statement `fault` at these steps, on one rank."""
    folder.mkdir(exist_ok=True)
    (folder / "plugin.py").write_text(PLUGIN.format(steps=steps, fault=fault))
    return "--plugin", folder / "plugin.py", "--method=faulty"


def test_one_ranks_bad_gradient_skips_the_step_on_all_and_several_stop_the_run(flags, tmp_path):
    once, often, nan = tmp_path / "once", tmp_path / "often", "weights[0][0] = torch.nan"
    commands = [
        flags(once, *faulty(once, [3], nan), "--save-interval=1", "--use-distributed-optimizer"),
        flags(often, *faulty(often, [2, 3, 4], nan)),
    ]
    errors = train_each(2, commands, tmp_path)
    assert errors[0] is None and "not finite in 3 steps in a row, up to step 4" in errors[1]
    metrics = lines(once / "metrics.jsonl")
    assert [each["skipped"] for each in metrics] == [False, False, True, False, False, False]
    assert metrics[2]["grad_norm"] is None and metrics[2]["time/weight_sync"] == 0
    before, skipped, after = (read_checkpoint(once / f"iter_{step:07d}") for step in (2, 3, 6))
    torch.testing.assert_close(skipped, before, rtol=0, atol=0)
    assert all(each.isfinite().all() for kind in after.values() for each in kind.values())
    assert folders.latest(often).step == len(lines(often / "metrics.jsonl")) == 4


def test_one_ranks_error_ends_all_and_is_shown_once(flags, tmp_path):
    fault = f"open({str(tmp_path / 'when')!r}, 'w').close(); raise KeyError('a' + 'bsent')"
    done = run(torchrun(2, "pretrain_opdv.py", *flags(tmp_path, *faulty(tmp_path, [2], fault))), status=1)
    assert time.time() - (tmp_path / "when").stat().st_mtime < 60
    assert done.stderr.count("KeyError: 'absent'") == 1 and "rank 1 failed" in done.stderr
    assert "Connection" not in done.stderr


def test_running_out_of_memory_names_the_flags_that_help(flags, tmp_path):
    message = Forked("train", *flags(tmp_path, *faulty(tmp_path, [1], "torch.empty(2**55)"))).ends(1)
    assert "out of memory" in message and "--max-tokens-per-pack" in message


@pytest.fixture
def bad_rows(rows, tmp_path):
    """Row 1's image is missing, and row 3's is cut short, which shows only when it is decoded."""
    records = lines(rows)
    (tmp_path / "cut.png").write_bytes((rows.parent / "3.png").read_bytes()[:900])
    records[1]["images"] = ["gone.png"]
    records[3]["images"] = ["cut.png"]
    (tmp_path / "bad.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return tmp_path / "bad.jsonl"


def test_bad_rows_are_skipped_counted_and_listed(flags, bad_rows, tmp_path):
    folder = tmp_path / "run"
    Forked(
        "train", *flags(folder, "--data-path", bad_rows, "--on-bad-row=skip", "--global-batch-size=1")
    ).ends()
    listed = lines(folder / "bad_rows.jsonl")
    assert [each["row"] for each in listed] == [1, 3] and "line 4" in listed[1]["message"]
    assert {each["row"] for path in folder.glob("rollouts/*") for each in lines(path)} == {0, 2, 4}
    assert lines(folder / "metrics.jsonl")[-1]["bad_rows"] == 2


def test_a_row_that_fails_late_saves_the_run(flags, bad_rows, rows, tmp_path):
    (tmp_path / "gone.png").write_bytes((rows.parent / "1.png").read_bytes())
    folder = tmp_path / "run"
    command = "train", *flags(folder, "--data-path", bad_rows, "--global-batch-size=1", "--seed=3")
    assert "bad.jsonl, line 4" in Forked(*command).ends(2)
    assert folders.latest(folder).step == len(lines(folder / "metrics.jsonl")) > 0
    Forked(*command, "--on-bad-row=skip").ends()


def test_equal_views_give_no_margin_and_no_loss(flags, rows, tmp_path):
    same = [record | {"negative_images": record["images"]} for record in lines(rows)]
    (tmp_path / "same.jsonl").write_text("".join(json.dumps(record) + "\n" for record in same))
    more = "--positive-view=original", "--train-iters=1"
    Forked("train", *flags(tmp_path / "a", "--data-path", tmp_path / "same.jsonl", *more)).ends()
    (step,) = lines(tmp_path / "a/metrics.jsonl")
    assert (step["margin_mean"], step["trust_fraction"], step["loss"], step["grad_norm"]) == (0, 0, 0, 0)
    Forked("train", *flags(tmp_path / "b", "--method=vision-opd", *more)).ends()
    assert abs(lines(tmp_path / "b/metrics.jsonl")[0]["loss"]) < 1e-7


def test_the_teacher_moves_in_bf16_at_the_papers_learning_rate(flags, tmp_path):
    more = "--bf16", "--lr=2e-6", "--lr-warmup-iters=0", "--train-iters=2", "--save-interval=1"
    Forked("train", *flags(tmp_path, *more)).ends()
    first, second = (read_checkpoint(tmp_path / f"iter_000000{step}") for step in (1, 2))
    name = "model.language_model.layers.1.mlp.up_proj.weight"
    move = (second["teacher"][name] - first["teacher"][name]).double()
    wanted = 0.05 * (second["student"][name].double() - first["teacher"][name].double())
    assert (
        move - wanted
    ).norm() < 0.1 * wanted.norm()  # float32 itself rounds so small a move by a few percent


def test_a_placeholder_in_a_response_is_a_plain_token(flags, tiny_model, tmp_path):
    image = json.loads((tiny_model("qwen3_vl", True) / "config.json").read_text())["image_token_id"]
    responses = [[5, image, image, 9], [5, 7]]
    (tmp_path / "r.jsonl").write_text(
        "".join(json.dumps({"step": 1, "row": 0, "response_ids": ids}) + "\n" for ids in responses)
    )
    Forked(
        "train", *flags(tmp_path / "run", "--replay-rollouts", tmp_path / "r.jsonl", "--train-iters=1")
    ).ends()
    first, second = lines(tmp_path / "run/rollouts/step_000001.jsonl")
    assert len(first["margins"]) == 4 and first["margins"][0] == pytest.approx(second["margins"][0], abs=1e-6)


@pytest.mark.slow
def test_three_hundred_steps_stay_flat(flags, tmp_path):
    from pathlib import Path

    job, seen = Forked("train", *flags(tmp_path, "--train-iters=310", "--lr=1e-5")), []
    for step in (63, 303):
        job.wait_for((tmp_path / f"rollouts/step_{step:06d}.jsonl").exists)
        process = Path(f"/proc/{job.process.pid}")
        seen.append((int((process / "statm").read_text().split()[1]), len(list((process / "fd").iterdir()))))
    job.ends()
    (early_pages, early_files), (late_pages, late_files) = seen
    assert late_pages < 1.03 * early_pages and late_files <= early_files + 2
