"""No interruption leaves an exported model in a hidden folder."""

import os
import signal
import subprocess
import sys

import pytest

from megatron_opdv.checkpoint.scratch import scratch_folder
from tests.processes import ROOT

EXPORTING = """
import pathlib, signal, sys, time
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
from megatron_opdv.checkpoint.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "hf").write_text("weights")
    print("written", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_it_goes_when_its_process_is_killed(tmp_path, number):
    parent = tmp_path / "a $b; 'c'"
    parent.mkdir()
    command = [sys.executable, "-c", EXPORTING, parent]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, start_new_session=True)
    assert process.stdout.readline() == b"written\n"
    assert list(parent.glob(".export-*/hf"))
    os.killpg(process.pid, number)
    process.communicate(timeout=60)
    assert not list(parent.iterdir())


def test_an_abandoned_one_goes_but_not_one_in_use_or_a_users(tmp_path):
    for name in ".export-a1b2c3d4/hf", ".export-e5f6g7h8/peft", ".export-settings/mine", ".export-old/hf":
        (tmp_path / name).mkdir(parents=True)
    with scratch_folder(tmp_path) as in_use:
        (in_use / "hf").mkdir()
        with scratch_folder(tmp_path):
            assert (in_use / "hf").exists()
    assert {path.name for path in tmp_path.iterdir()} == {".export-settings", ".export-old"}
