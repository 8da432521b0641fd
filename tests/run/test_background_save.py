"""--async-save: a save that runs beside later steps."""

import signal

import pytest
import torch

from megatron_opdv.checkpoint import folders
from megatron_opdv.verify.parity import read_checkpoint
from tests.processes import Forked, lines, train_each
from tests.run.test_resume import assert_same_run

# Holds each write of an even step back until the step after it has changed the weights.
LATE = """
import time
from megatron_opdv.checkpoint import store

if not hasattr(store, "prompt_save"):
    store.prompt_save = store.save

def late(folder, blocks, manifest, *rest):
    following = folder / f"rollouts/step_{manifest['step'] + 1:06d}.jsonl"
    while manifest["step"] in (2, 4) and not following.exists():
        time.sleep(0.01)
    store.prompt_save(folder, blocks, manifest, *rest)

store.save = late
"""
# Kills the process at the Nth call that touches the disk during the second save.
KILL = """
import itertools, os, signal, sys, threading
from megatron_opdv.checkpoint import store, writer

writer.FILE_BYTES, real, calls = 300_000, store.save, itertools.count()

def watch(frame, event, called):
    names = "mkdir", "fsync", "rename", "replace", "unlink", "rmdir"
    if event == "c_call" and called.__name__ in names and next(calls) == {moment}:
        os.kill(os.getpid(), signal.SIGKILL)

def save(folder, blocks, manifest, *rest):
    assert threading.current_thread() is not threading.main_thread()
    sys.setprofile(watch if manifest["step"] == 2 else None)
    real(folder, blocks, manifest, *rest)

store.save = save
"""


def test_a_late_write_holds_its_own_step_on_every_rank(flags, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    common = "--save-interval=2", "--use-distributed-optimizer"
    late = flags(tmp_path / "late", *common, "--async-save", "--plugin", tmp_path / "late.py")
    assert train_each(2, [flags(tmp_path / "plain", *common), late], tmp_path) == [None, None]
    assert_same_run(tmp_path / "late", tmp_path / "plain")
    for step in 2, 4:
        got, wanted = (folders.path_of(tmp_path / name, step) for name in ("late", "plain"))
        folders.Checkpoint.read(got).verify()
        torch.testing.assert_close(read_checkpoint(got), read_checkpoint(wanted), rtol=0, atol=0)


def test_a_write_that_fails_stops_the_run_before_the_next_save(flags, tmp_path):
    command = flags(tmp_path, "--async-save", "--train-iters=9999", "--save-interval=20")
    message = Forked("train", *command, limit_bytes=1_000_000).ends(1)
    assert "full" in message and "Done" not in message
    assert 20 <= len(lines(tmp_path / "metrics.jsonl")) < 40 and not folders.saved_steps(tmp_path)


@pytest.mark.slow
def test_a_kill_at_each_touch_of_the_disk_loses_nothing(flags, tmp_path):
    sizes = "--train-iters=3", "--save-interval=1", "--keep-checkpoints=1", "--rollouts-per-prompt=2"
    Forked("train", *flags(tmp_path / "calm", *sizes)).ends()
    left = []
    for moment in range(0, 40, 2):
        (tmp_path / "kill.py").write_text(KILL.format(moment=moment))
        command = "train", *flags(run := tmp_path / str(moment), *sizes, "--async-save")
        Forked(*command, "--plugin", tmp_path / "kill.py").ends(-signal.SIGKILL)
        left.append(folders.latest(run).step)
        Forked(*command).ends()
        assert_same_run(run, tmp_path / "calm")
    assert left == sorted(left) and {*left} == {1, 2}
