"""Servers that the trainer starts itself, and pushes of adapters.

vLLM's CPU build answers /sleep and /wake_up, but frees nothing. So their order is checked on a stand-in that
follows its source: while asleep it holds no weights, and schedules no request.
"""

import json
import os
import signal
import sys
import time

import pytest
import torch

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from tests.cluster.test_launcher import alive
from tests.processes import Forked, lines
from tests.rollout.fake_server import CHAT
from tests.rollout.real_server import SERVER_ENVIRONMENT, RealServer, needs_vllm, write_model
from tests.rollout.samples import SMALL, metrics, path_flags, train

# It notes how it was started, has a worker as vLLM has, and hands every connection to the stand-in.
PROGRAM = """#!{python}
import asyncio, json, os, subprocess, sys
pids = [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]
with open({notes!r}, "a") as notes:
    print(json.dumps(dict(words=sys.argv, pids=pids, variables=list(os.environ))), file=notes)
if "--broken" in sys.argv:
    sys.exit("no such flag")
async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def relay(reader, writer):
    back, onward = await asyncio.open_connection("127.0.0.1", {port})
    await asyncio.gather(pipe(reader, onward), pipe(back, writer))
async def main():
    port = int(sys.argv[sys.argv.index("--port") + 1])
    await (await asyncio.start_server(relay, "127.0.0.1", port)).serve_forever()
asyncio.run(main())
"""


def colocated(model, folder, variables, *flags, ranks=0):
    """Start a short run with --colocate-rollouts and these environment variables, into folder/run.

    With no `ranks`, it is started as `opdv train`.
    """
    plugin = folder / "variables.py"
    plugin.write_text(f"import os; os.environ.update({variables!r})")
    words = [*path_flags(model, folder), "--plugin", plugin, "--colocate-rollouts", *SMALL, *flags]
    if not ranks:
        words.insert(0, "train")
    return Forked(*words, ranks=ranks)


@pytest.fixture
def start(fake_server, tmp_path):
    """Yield a function that starts a run whose vllm is PROGRAM. Its `server` is the stand-in behind that.

    After the test, no process that PROGRAM noted may be left.
    """
    server = fake_server()
    notes = tmp_path / "notes"
    program = tmp_path / "vllm"
    program.write_text(PROGRAM.format(python=sys.executable, notes=str(notes), port=server.port))
    program.chmod(0o755)

    def start(*flags, ranks=0):
        variables = {"OPDV_VLLM": str(program)}
        return colocated(
            server.model.folder, tmp_path, variables, "--max-logprob-gap=99", *flags, ranks=ranks
        )

    start.server = server
    yield start

    pids = []
    for note in lines(notes):
        pids += note["pids"]
    deadline = time.monotonic() + 10
    while any(map(alive, pids)):
        assert time.monotonic() < deadline, "a server has outlived its trainer"
        time.sleep(0.05)


def test_servers_sleep_while_the_trainer_works_and_wake_for_a_push_and_a_draw(start, tmp_path):
    start("--train-iters=2", "--tensor-model-parallel-size=2", '--vllm-flags=--seed "1 2"', ranks=2).ends()
    marks = {"/sleep": "z", "/wake_up": "w", "/collective_rpc": "P", CHAT: "d"}
    assert "".join(marks.get(path, "") for path, _ in start.server.calls) == "dz" + "wPddz" * 2 + "wP"
    (note,) = lines(tmp_path / "notes")
    assert (
        "--enable-sleep-mode --tensor-parallel-size 2" in " ".join(note["words"])
        and note["words"][-1] == "1 2"
    )
    assert not {"RANK", "MASTER_PORT", "WORLD_SIZE"} & {*note["variables"]}


@pytest.mark.parametrize("how", ["SIGKILL", "SIGTERM", "lost", "broken"])
def test_the_server_ends_on_every_way_out(start, tmp_path, how):
    job = start("--train-iters=9999", *["--vllm-flags=--broken"] * (how == "broken"))
    if how == "broken":
        assert "no such flag" in job.ends(1)
        return
    job.wait_for(lambda: metrics(tmp_path, "step"))
    victim = lines(tmp_path / "notes")[0]["pids"][0] if how == "lost" else job.process.pid
    os.kill(victim, getattr(signal, how, signal.SIGKILL))
    assert ("Saved step" in job.ends({"SIGKILL": -9, "SIGTERM": 0, "lost": 1}[how])) == (how != "SIGKILL")


@pytest.mark.fast
@pytest.mark.parametrize(
    "other", ["--rollout-url=a:1", "--overlap-rollouts", "--weight-push=nccl", "--method=sft"]
)
def test_flags_that_do_not_go_with_it(other):
    with pytest.raises(UserError, match=other.partition("=")[0]):
        parse_settings(["--hf-model=m", "--data-path=d", "--save=s", "--colocate-rollouts", other])


@needs_vllm
@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(each, marks=pytest.mark.slow) for each in ("smolvlm", "qwen3_5"))]
)
def test_real_vllm_is_started_takes_adapters_and_follows_them(tmp_path, family):
    if family == "qwen3_5" and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("needs a CPU with bf16")
    model, bf16 = write_model(tmp_path / "model", family, tied=True), family == "qwen3_5"
    flags = "--lora-rank=4", "--lr=3e-3", *["--vllm-flags=--dtype bfloat16"] * bf16
    assert "merged" not in colocated(model, tmp_path, SERVER_ENVIRONMENT, *flags).ends()
    print(json.dumps(metrics(tmp_path, "rollout_logprob_gap")))
    assert min(metrics(tmp_path, "grad_norm")) > 0
    assert max(metrics(tmp_path, "rollout_logprob_gap")) < (0.05 if bf16 else 1e-4)
    assert (tmp_path / "run/vllm_0.log").read_text().count("Loaded new LoRA adapter") == 5


@needs_vllm
@pytest.mark.slow
def test_adapters_full_weights_and_merged_weights_take_turns_on_one_server(tmp_path):
    model = write_model(tmp_path / "model", "qwen3_vl", tied=True)
    runs = ["--lora-rank=4 --lr=3e-3", "", "--lora-rank=4 --lr=3e-3", "--lora-rank=9 --lr=3e-3"]
    with RealServer(model, tmp_path / "server.log", "--lora-rank=8") as server:
        for index, flags in enumerate(runs):
            (folder := tmp_path / str(index)).mkdir()
            status, output = train(model, server.url, folder, *flags.split(), processes=2)
            assert status == 0 and ("pushing merged weights" in output) == ("rank=9" in flags), output
            assert max(metrics(folder, "rollout_logprob_gap")) < 1e-4
