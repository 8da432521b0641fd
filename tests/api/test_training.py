"""`megatron_opdv.train` and `export`, as a script or a notebook calls them."""

import json
import subprocess
import sys

import pytest

import megatron_opdv
from tests.processes import ROOT, Forked, lines

SCRIPT = """
import contextlib, io, json, logging, signal, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import megatron_opdv

model, rows, folder = map(Path, sys.argv[1:])
flags = dict(hf_model=model, data_path=rows, train_iters=3)
flags |= dict(global_batch_size=2, max_response_length=4, lr=1e-3)


def process_state():
    logger = logging.getLogger("megatron_opdv")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return handlers, list(logger.handlers), logger.propagate


before = process_state()
output = io.StringIO()  # like a notebook's, it has no file descriptor
with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
    stopped = megatron_opdv.train(save=folder / "run", exit_interval=2, **flags)
    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(megatron_opdv.train, save=folder / "run", **flags).result()
    again = megatron_opdv.train(save=folder / "run", **flags)
    adapters = megatron_opdv.train(save=str(folder / "adapters"), lora_rank=2, **flags)
    planned = megatron_opdv.train(save=folder / "planned", dry_run=True, **flags)
    exported = megatron_opdv.export(load=folder / "run", output=folder / "hf")
    megatron_opdv.export(load=adapters.folder, output=folder / "peft", adapter=True)
    try:
        megatron_opdv.train(save=folder / "run", seed=1, **flags)
    except megatron_opdv.UserError as error:
        refusal = str(error)

results = [[result.finished, result.metrics] for result in (stopped, resumed, again, planned)]
print(json.dumps([results, str(exported), refusal, output.getvalue(), process_state() == before]))
"""


def test_calls_in_one_process_give_what_the_commands_give(tiny_model, rows, tmp_path):
    model = tiny_model("qwen3_vl", True)
    script = subprocess.run(
        [sys.executable, "-c", SCRIPT, model, rows, tmp_path], capture_output=True, text=True, cwd=ROOT
    )
    assert script.returncode == 0, script.stderr
    results, exported, refusal, output, state_is_kept = json.loads(script.stdout)

    sizes = ["--train-iters=3", "--global-batch-size=2", "--max-response-length=4", "--lr=1e-3"]
    Forked("train", f"--hf-model={model}", f"--data-path={rows}", f"--save={tmp_path}/cli", *sizes).ends()
    Forked("export", f"--load={tmp_path}/cli", f"--output={tmp_path}/cli_hf").ends()
    losses = [record["loss"] for record in lines(tmp_path / "cli/metrics.jsonl")]

    found = [(finished, [record["loss"] for record in metrics]) for finished, metrics in results]
    assert found == [(False, losses[:2]), (True, losses), (True, losses), (False, [])]
    assert exported == str(tmp_path / "hf")
    (weights,) = (tmp_path / "hf").glob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "cli_hf" / weights.name).read_bytes()
    assert (tmp_path / "peft/adapter_config.json").exists()
    assert (tmp_path / "run/report.html").exists()
    assert "--seed was 1234 and is 1" in refusal
    assert "step 3/3" in output
    assert state_is_kept


@pytest.mark.fast
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dtype": "float16"}, "--dtype must be one of auto"),
        ({"adaptor": True}, "Did you mean --adapter"),
        ({"adapter": "no"}, "True or False"),
    ],
)
def test_export_refuses_a_wrong_keyword(tmp_path, flags, message):
    with pytest.raises(megatron_opdv.UserError, match=message):
        megatron_opdv.export(load=tmp_path, output=tmp_path / "hf", **flags)
