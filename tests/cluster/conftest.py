"""A real Slurm of the tests' own: two nodes on loopback, each with eight files that pass for GPUs."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.rollout.real_server import free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=5
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=16000 Gres=gpu:8
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=16000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, config):
        self.environment = os.environ | {"SLURM_CONF": str(config)}
        self.jobs = []

    def run(self, *command, cwd=None, **variables):
        variables = self.environment | {name: str(value) for name, value in variables.items()}
        return subprocess.check_output(command, env=variables, cwd=cwd, text=True).strip()

    def submit(self, *words, cwd, **variables):
        self.jobs.append(self.run("sbatch", "--parsable", *words, cwd=cwd, **variables))
        self.output = cwd / f"slurm-{self.jobs[-1]}.out"
        return self.jobs[-1]

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", self.jobs[-1]))[1]

    def until(self, done, seconds=120):
        deadline = time.monotonic() + seconds
        while not done():
            log = self.output.read_text() if self.jobs and self.output.exists() else ""
            assert time.monotonic() < deadline, log
            assert not (self.jobs and self.ended()) or done(), log
            time.sleep(0.5)

    def ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def finish(self, seconds=120):
        self.until(self.ended, seconds)
        return self.field("JobState")

    def warn_of_time_limit(self):
        self.run("scancel", "--batch", "--signal=USR1", self.jobs[-1])


@pytest.fixture(scope="session")
def cluster():
    programs = ("munged", "slurmctld", "slurmd", "sbatch", "curl")
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip("needs root, curl, and Debian's slurmctld, slurmd and slurm-client")
    with tempfile.TemporaryDirectory() as name:  # short, for a socket
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        config = folder / "slurm.conf"
        config.write_text(CONFIG.format(folder=folder, host=host, ports=[free_port() for _ in range(3)]))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7] Flags=nvidia_gpu_env\n")
        for index in range(8):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "munge.key").write_bytes(os.urandom(64))
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket"]
        munged += [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        slurm, daemons = Slurm(config), []
        try:
            for command in munged, ["slurmctld", "-D"], ["slurmd", "-DNn1"], ["slurmd", "-DNn2"]:
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                daemons.append(subprocess.Popen(command, env=slurm.environment, **quiet))
                slurm.until((folder / "munge.socket").exists)
            slurm.until(lambda: slurm.run("sinfo", "--noheader", "--format=%D %T") == "2 idle")
            yield config
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def slurm(cluster):
    slurm = Slurm(cluster)
    yield slurm
    for job in slurm.jobs:
        slurm.run("scancel", "--quiet", job)
    if slurm.jobs:
        slurm.finish()
