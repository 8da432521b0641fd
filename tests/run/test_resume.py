"""A run that is stopped, killed or damaged loses nothing."""

import functools
import json
import os
import random
import shutil
import signal
import time
from contextlib import suppress

import pytest
import torch

from megatron_opdv.checkpoint import folders
from megatron_opdv.verify.parity import read_checkpoint
from tests.processes import Forked, lines, train_each

SCHEDULE = "--lr-decay-style=cosine"


def record(run, but="time/"):
    """Return a run's metrics and rollouts, without what depends on the machine or starts with `but`."""
    ignored = ("time/", "memory", "tokens_per_second", but)
    metrics = []
    for line in lines(run / "metrics.jsonl"):
        metrics.append({name: value for name, value in line.items() if not name.startswith(ignored)})
    rollouts = {path.name: path.read_text() for path in run.glob("rollouts/*.jsonl")}
    return metrics, rollouts


def assert_same_run(run, other, **options):
    """Assert that two runs have the same records and, bit for bit, the same last checkpoint."""
    assert record(run, **options) == record(other, **options)
    tensors = read_checkpoint(folders.latest(run).path)
    other_tensors = read_checkpoint(folders.latest(other).path)
    assert tensors.keys() == {"student", "teacher", "exp_avg", "exp_avg_sq"}
    torch.testing.assert_close(tensors, other_tensors, rtol=0, atol=0)


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    """The folder of a run of six steps that was never stopped."""
    run = tmp_path_factory.mktemp("whole")
    Forked("train", *flags(run, SCHEDULE, "--save-interval=2")).ends()
    return run


def test_the_run_folder_has_what_is_promised(whole):
    metrics = lines(whole / "metrics.jsonl")
    keys = """loss grad_norm lr trust_fraction margin_mean entropy response_length accuracy
    rollout_logprob_gap tokens/student tokens/teacher memory_peak_mb time/step time/data time/rollout
    time/vision time/teacher time/student time/optimizer time/weight_sync"""
    assert [each["step"] for each in metrics] == [1, 2, 3, 4, 5, 6]
    assert all(isinstance(each[key], int | float) for each in metrics for key in keys.split())
    assert [each["lr"] for each in metrics[:3]] == pytest.approx([0, 1.5e-3, 3e-3])
    # The sampler follows large updates, with tied embeddings.
    assert max(each["rollout_logprob_gap"] for each in metrics) < 1e-5
    seen = [
        each["row"] for step in range(1, 6) for each in lines(whole / f"rollouts/step_{step:06d}.jsonl")[::8]
    ]
    assert sorted(seen[:5]) == sorted(seen[5:]) == [0, 1, 2, 3, 4] and seen[:5] != seen[5:]
    assert (whole / "latest_checkpointed_iteration.txt").read_text() == "6"
    assert folders.saved_steps(whole) == [2, 4, 6]
    assert json.loads((whole / "config.json").read_text())["settings"]["distill_top_k"] == 100
    assert list(whole.glob("tensorboard/events*")) and (whole / "report.html").exists()


def test_replay_of_a_run_gives_its_weights(whole, flags, tmp_path):
    Forked(
        "train", *flags(tmp_path, SCHEDULE, "--replay-rollouts", whole / "rollouts", "--feature-cache-mb=9")
    ).ends()
    assert_same_run(tmp_path, whole)


def test_stopped_and_resumed_equals_never_stopped(whole, flags, tmp_path):
    command = "train", *flags(tmp_path, SCHEDULE, "--exit-interval=2")
    for step in (2, 4):
        assert f"after step {step}" in Forked(*command).ends()
        assert not (tmp_path / "finished").exists()
    Forked(*command).ends()
    assert "Nothing to do" in Forked(*command).ends()
    assert_same_run(tmp_path, whole)
    assert folders.saved_steps(tmp_path) == [4, 6]


@pytest.mark.parametrize(
    "saving", [(), pytest.param(("--async-save",), marks=pytest.mark.slow)], ids=["plain", "background"]
)
def test_twenty_kills(flags, tmp_path, saving):
    sizes = "--train-iters=16", "--save-interval=1", "--keep-checkpoints=1", "--rollouts-per-prompt=2"
    calm = Forked("train", *flags(tmp_path / "calm", *sizes))
    run, draw, inside_a_save = tmp_path / "killed", random.Random(0), 0
    partial = folders.partial_path(run)

    def written(path):
        with suppress(FileNotFoundError):
            return path.stat().st_mtime_ns > started

    # Each kill comes a random time after one of these is written: at the start, in a save, or as it prunes.
    for moment in [run / "config.json", partial, run / "metrics.jsonl", run / folders.TRACKER] * 5:
        started = time.time_ns()
        job = Forked("train", *flags(run, *sizes, *saving))
        job.wait_for(functools.partial(written, moment))
        time.sleep(0.3 * draw.random() ** 3)
        job.process.kill()
        job.ends(-signal.SIGKILL)
        inside_a_save += bool(written(partial))
        if latest := folders.latest(run):
            latest.verify()
    assert inside_a_save >= 3 and folders.latest(run).step >= 5
    Forked("train", *flags(run, *sizes, *saving)).ends()
    calm.ends()
    assert_same_run(run, tmp_path / "calm")


@pytest.mark.parametrize("how", ["SIGTERM", "SIGUSR1", "stop"])
def test_a_warning_saves_and_exits_and_a_second_job_is_refused(flags, tmp_path, how):
    command = "train", *flags(tmp_path, "--train-iters=9999", "--save-interval=9999")
    job = Forked(*command)
    job.wait_for((tmp_path / "rollouts/step_000002.jsonl").exists)
    assert "another job is running" in Forked(*command).ends(2)
    (tmp_path / "stop").touch() if how == "stop" else os.kill(job.process.pid, getattr(signal, how))
    assert how in job.ends()
    assert folders.latest(tmp_path).step == len(lines(tmp_path / "metrics.jsonl")) >= 2


@pytest.mark.parametrize("saving", [(), ("--async-save",)], ids=["plain", "background"])
def test_a_full_disk_keeps_the_last_checkpoint(whole, flags, tmp_path, saving):
    command = "train", *flags(tmp_path, SCHEDULE, "--exit-interval=3", "--keep-checkpoints=1", *saving)
    Forked(*command).ends()
    message = Forked(*command, limit_bytes=1_000_000).ends(1)
    assert "full" in message and "last whole checkpoint is kept" in message
    assert folders.saved_steps(tmp_path) == [3] and not folders.partial_path(tmp_path).exists()
    Forked(*command).ends()
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("damage", ["flip", "cut", "manifest"])
def test_damage_is_found_and_the_checkpoint_before_is_offered(whole, flags, tmp_path, damage):
    run = shutil.copytree(whole, tmp_path / "run")
    file = run / "iter_0000006" / ("opdv.json" if damage == "manifest" else "__0_0.distcp")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if damage == "flip" else content[:-20])
    command = "train", *flags(run, SCHEDULE)
    for refused in (command, ("export", "--load", run, "--output", tmp_path / "hf")):
        assert "is damaged" in (message := Forked(*refused).ends(2)) and "iter_0000004, write 4" in message
    (run / folders.TRACKER).write_text("4\n")
    Forked(*command).ends()
    assert_same_run(run, whole)


def test_a_changed_run_is_named_and_left_alone(whole, flags, rows, tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text(rows.read_text().replace("What", "Why"))
    before = record(whole)
    for change, named in [
        (f"--hf-model={tiny_model('qwen3_vl')}", "--hf-model has other content"),
        (f"--data-path={tmp_path / 'rows.jsonl'}", "--data-path has other content"),
        ("--method=vision-opd", "--method was opd-v and is vision-opd"),
    ]:
        assert named in Forked("train", *flags(whole, "--train-iters=9", change)).ends(2)
    assert record(whole) == before


def test_resume_in_other_layouts(whole, flags, tmp_path):
    """One process, then tensor-parallel, a sharded optimizer and a pipeline; with sampling all along."""
    run = tmp_path / "run"
    Forked("train", *flags(run, SCHEDULE, "--exit-interval=2")).ends()
    layouts = [
        "--tensor-model-parallel-size=2",
        "--use-distributed-optimizer",
        "--pipeline-model-parallel-size=2",
    ]
    commands = [flags(run, SCHEDULE, "--exit-interval=1", layout) for layout in [*layouts, layouts[1]]]
    # With bf16 and a sharded optimizer, a resume is exact too.
    sharded = "--bf16", "--use-distributed-optimizer", "--vision-encoder=trained"
    commands += [
        flags(tmp_path / "once", *sharded),
        *[flags(tmp_path / "twice", *sharded, "--exit-interval=3")] * 2,
    ]
    assert train_each(2, commands, tmp_path) == [None] * len(commands)
    assert_same_run(tmp_path / "twice", tmp_path / "once")
    for got, wanted in zip(lines(run / "metrics.jsonl"), lines(whole / "metrics.jsonl"), strict=True):
        assert got["loss"] == pytest.approx(wanted["loss"], rel=1e-3) and got["rollout_logprob_gap"] < 1e-5
    got, wanted = (read_checkpoint(each / "iter_0000006") for each in (run, whole))
    for kind, tolerance in {"student": 1e-4, "teacher": 1e-4, "exp_avg": 1e-3, "exp_avg_sq": 1e-3}.items():
        assert (
            max((got[kind][name] - each).norm() / each.norm() for name, each in wanted[kind].items())
            < tolerance
        )
