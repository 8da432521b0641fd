"""The real recipes under real Slurm, with stand-ins for the servers and the trainer."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_opdv.config.parser import parse_settings

ROOT = Path(__file__).parents[2]
RECIPES = {
    "opdv_qwen3vl_4b": "Qwen/Qwen3-VL-4B-Instruct",
    "opdv_qwen3vl_8b": "Qwen/Qwen3-VL-8B-Instruct",
    "opdv_qwen35_4b": "Qwen/Qwen3.5-4B",
    "opdv_qwen35_9b": "Qwen/Qwen3.5-9B",
}
# Lacks the module that LACKS names, until pip is called and PIP is not "fails".
PYTHON = """#!/bin/sh
if [ "$2" = pip ]; then echo "$*" >>pip.txt; [ "$PIP" != fails ]; exit; fi
case "$4" in *"${LACKS:-nothing}"*) [ -e pip.txt ] && [ "$PIP" != fails ] ;; esac
"""


@pytest.fixture
def recipe(tmp_path):
    """In a checkout that is not where the job is submitted."""
    checkout = tmp_path / "my checkout"
    shutil.copytree(ROOT / "slurm", checkout / "slurm")
    (checkout / ".venv/bin").mkdir(parents=True)
    shutil.copytree(ROOT / "tools", checkout / "tools")
    (checkout / ".venv/bin/python").write_text(PYTHON)
    (checkout / ".venv/bin/python").chmod(0o755)
    for name in ("opdv", "torchrun", "vllm"):
        program = checkout / ".venv/bin" / name
        program.write_text(f"#!{sys.executable}\n" + Path(__file__).with_name("stand_in.py").read_text())
        program.chmod(0o755)
    return checkout / "slurm/opdv_qwen3vl_8b.sh"


def calls(folder, role):
    path = folder / "calls.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [call for call in map(json.loads, lines) if call["role"] == role]


def value(call, flag):
    return call["words"][call["words"].index(flag) + 1]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_nothing_is_left(folder):
    started = [pid for call in calls(folder, "serve") + calls(folder, "train") for pid in call["pids"]]
    assert started
    assert not list(filter(alive, started))


@pytest.mark.parametrize(("name", "model"), RECIPES.items())
def test_sbatch_alone_fetches_splits_and_cleans_up(slurm, recipe, tmp_path, name, model):
    slurm.submit(recipe.with_name(f"{name}.sh"), cwd=tmp_path)
    assert slurm.finish() == "COMPLETED"
    (fetch,), (train,) = calls(tmp_path, "data"), calls(tmp_path, "train")
    assert value(train, "--data-path") == value(fetch, "fetch") + "/train.jsonl"
    assert (train["gpus"], value(train, "--nproc-per-node")) == ("0,1,2,3,4,5", "6")
    servers = calls(tmp_path, "serve")
    assert sorted((call["gpus"], value(call, "--host")) for call in servers) == [
        ("6", "127.0.0.1"),
        ("7", "127.0.0.1"),
    ]
    assert {value(call, "--hf-model") for call in [*servers, train]} == {model}
    assert f"finished: runs/{name}" in slurm.output.read_text()
    settings = parse_settings(train["words"][train["words"].index("megatron_opdv") + 1 :])
    assert settings.overlap_rollouts and settings.layout.bf16 and settings.async_save
    assert settings.layout.recompute_as_needed and settings.layout.overlap_param_gather
    assert train["binding"].endswith("none") and not (tmp_path / "pip.txt").exists()
    assert settings.global_batch_size * settings.layout.tensor_model_parallel_size % 6 == 0
    assert_nothing_is_left(tmp_path)


def test_the_30b_recipe_gives_each_server_two_gpus(slurm, recipe, tmp_path):
    slurm.submit("--nodes=2", recipe.with_name("opdv_qwen3vl_30b.sh"), cwd=tmp_path, ASYNC_SAVE=0)
    assert slurm.finish() == "COMPLETED"
    assert [(call["gpus"], value(call, "--tensor-parallel-size")) for call in calls(tmp_path, "serve")] == [
        ("6,7", "2")
    ] * 2
    words = calls(tmp_path, "train")[0]["words"]
    settings = parse_settings(words[words.index("megatron_opdv") + 1 :])
    assert (
        "30B-A3B" in settings.hf_model
        and settings.layout.least_processes == 4 * 6
        and not settings.async_save
    )


def test_colocation_gives_the_trainer_every_gpu_and_adapters_reach_the_servers(slurm, recipe, tmp_path):
    slurm.submit(recipe, "--colocate-rollouts", cwd=tmp_path, SERVER_FLAGS="--enforce-eager --seed 1")
    assert slurm.finish() == "COMPLETED" and not calls(tmp_path, "serve")
    (train,) = calls(tmp_path, "train")
    settings = parse_settings(train["words"][train["words"].index("megatron_opdv") + 1 :])
    assert value(train, "--nproc-per-node") == "8" and settings.vllm_flags == "--enforce-eager --seed 1"
    slurm.submit(recipe, "--lora-rank=24", cwd=tmp_path, LACKS="transformer_engine", PIP="fails")
    assert slurm.finish() == "COMPLETED"
    assert [value(call, "--lora-rank") for call in calls(tmp_path, "serve")] == ["24", "24"]


def test_what_a_gpu_needs_is_installed_unless_the_user_does_without(slurm, recipe, tmp_path):
    slurm.submit(recipe, "--transformer-impl", "local", cwd=tmp_path, LACKS="transformer_engine", PIP="fails")
    assert slurm.finish() == "COMPLETED" and not (tmp_path / "pip.txt").exists()
    slurm.submit(recipe.with_name("opdv_qwen35_4b.sh"), cwd=tmp_path, LACKS="fla.ops")
    assert slurm.finish() == "COMPLETED" and "flash-linear-attention" in (tmp_path / "pip.txt").read_text()


def test_without_transformer_engine_the_job_goes_on_and_leaves_none_of_it(slurm, recipe, tmp_path):
    slurm.submit(recipe, cwd=tmp_path, LACKS="transformer_engine", PIP="fails")
    assert (
        slurm.finish() == "COMPLETED" and "going on with Megatron's local layers" in slurm.output.read_text()
    )
    assert "uninstall" in (tmp_path / "pip.txt").read_text().splitlines()[-1]


def test_a_second_job_on_the_folder_touches_nothing(slurm, recipe, tmp_path):
    settings = {"cwd": tmp_path, "DATA_PATH": recipe, "ACT_TRAIN": "hang", "SAVE": "run"}
    first = slurm.submit(recipe, **settings)
    slurm.until(lambda: calls(tmp_path, "train"))
    (tmp_path / "run/stop").touch()
    slurm.submit(recipe, **settings)
    assert slurm.finish() == "FAILED" and "another job is running" in slurm.output.read_text()
    assert (tmp_path / "run/stop").exists() and len(calls(tmp_path, "serve")) == 2
    slurm.jobs.append(first)  # so that its end is awaited


def test_jobs_that_start_together_make_one_environment(slurm, recipe, tmp_path):
    checkout = recipe.parents[1]
    (checkout / ".venv/bin/vllm").rename(checkout / "vllm")
    (checkout / "tools/setup_vllm.sh").write_text(
        'echo made >>made; cd "$(dirname "$0")/.."; sleep 5; '
        "mkdir -p .venv-vllm-cuda/bin; cp vllm .venv-vllm-cuda/bin"
    )
    for name in "ab":
        slurm.submit(recipe, cwd=tmp_path, DATA_PATH=recipe, SAVE=name)
    assert slurm.finish() == "COMPLETED"
    slurm.jobs.reverse()
    assert slurm.finish() == "COMPLETED" and (tmp_path / "made").read_text() == "made\n"


def test_two_nodes_and_overrides(slurm, recipe, tmp_path):
    flags = ["--hf-model=my model", "--save", "a $run; *", "--data-path", recipe, "--lr", "1e-5"]
    slurm.submit("--nodes=2", recipe, *flags, cwd=tmp_path, ROLLOUT_GPUS=4, ROLLOUT_TP=2)
    assert slurm.finish() == "COMPLETED"
    servers, trainers = calls(tmp_path, "serve"), calls(tmp_path, "train")
    assert sorted(f"{call['node']} {call['gpus']}" for call in servers) == [
        "n1 4,5",
        "n1 6,7",
        "n2 4,5",
        "n2 6,7",
    ]
    assert sorted(value(call, "--node-rank") for call in trainers) == ["0", "1"]
    for train in trainers:
        assert {f"http://127.0.0.1:{value(call, '--port')}" for call in servers} < {*train["words"]}
        assert (value(train, "--hf-model"), value(train, "--lr")) == ("my model", "1e-5")
    assert (tmp_path / "a $run; *" / "finished").exists()


@pytest.mark.parametrize("trainer", ["obey", "hang"])
def test_a_dead_server_returns_and_the_time_limit_requeues(slurm, recipe, tmp_path, trainer):
    slurm.submit(recipe, cwd=tmp_path, DATA_PATH=recipe, ACT_TRAIN=trainer, STOP_SECONDS=4)
    slurm.until(lambda: calls(tmp_path, "train"))
    server, worker = calls(tmp_path, "serve")[0]["pids"]
    os.kill(server, signal.SIGKILL)
    slurm.until(lambda: len(calls(tmp_path, "serve")) == 3)
    assert not alive(worker)
    slurm.warn_of_time_limit()
    assert slurm.finish() == "COMPLETED"
    assert slurm.field("Restarts") == "1"
    assert ("no step ended" in slurm.output.read_text()) == (trainer == "hang")
    assert (tmp_path / "runs/opdv_qwen3vl_8b/finished").exists()
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("how", ["scancel", "stop file"])
def test_a_job_that_is_stopped_stays_stopped(slurm, recipe, tmp_path, how):
    job = slurm.submit(recipe, cwd=tmp_path, DATA_PATH=recipe, ACT_TRAIN="obey", SAVE=tmp_path)
    slurm.until(lambda: calls(tmp_path, "train"))
    slurm.run(*(["scancel", job] if how == "scancel" else ["touch", tmp_path / "stop"]))
    assert slurm.finish() == ("CANCELLED" if how == "scancel" else "COMPLETED")
    assert slurm.field("Restarts") == "0"
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"ACT_SERVE": "fail"}, "scripted failure of serve"),
        ({"ACT_CHECK": "fail"}, "scripted failure of check"),
        ({"ACT_TRAIN": "fail"}, "failed with status 1"),
        ({"LACKS": "find_library", "PIP": "fails"}, "set OPDV_KERNELS=0"),
        ({"CONTAINER": "image.sqsh", "CONTAINER_MOUNTS": "/a,b:/a,b"}, "'b:/a' is no path"),
        ({"ROLLOUT_GPUS": 8}, "8 GPUs do not split"),
        ({"ROLLOUT_TP": 3}, "must divide"),
        ({"TP": "two"}, "TP must be a whole number"),
        ({"DATA_PATH": "nothing.jsonl"}, "nothing.jsonl does not exist"),
    ],
)
def test_a_failure_ends_the_job_and_says_why(slurm, recipe, tmp_path, setting, message):
    slurm.submit(recipe, cwd=tmp_path, **({"DATA_PATH": recipe} | setting))
    assert slurm.finish() == "FAILED"
    assert message in slurm.output.read_text()
    assert not [pid for call in calls(tmp_path, "serve") for pid in call["pids"] if alive(pid)]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck():
    scripts = [*ROOT.glob("slurm/*.sh"), *ROOT.glob("tools/setup_vllm*.sh")]
    done = subprocess.run(["shellcheck", "-x", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_tables_submit_each_unfinished_row_with_flags_that_the_trainer_takes(tmp_path):
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "${ROLLOUT_GPUS:-2}" "$@" >>submitted\n')
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "runs/tables/opsd").mkdir(parents=True)
    (tmp_path / "runs/tables/opsd/finished").touch()
    command = [ROOT / "slurm/tables.sh", ROOT / "slurm/opdv_qwen35_4b.sh", "--data-path=rows"]
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(command, cwd=tmp_path, env=variables | {"RUNS": "ppo"}).returncode == 2
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    jobs = set()
    for line in (tmp_path / "submitted").read_text().splitlines():
        servers, flags = line[0], line.partition(str(command[1]))[2].split()
        flags += ["--rollout-url=http://127.0.0.1:1", "--overlap-rollouts"] * (servers != "0")
        settings = parse_settings(["--hf-model=m", *flags])
        jobs.add((settings.method, settings.positive_view, settings.negative_view, settings.save))
    assert len({job[:3] for job in jobs}) == len({job[3] for job in jobs}) == 10
    assert {job[0] for job in jobs} == {"opd-v", "vision-opd", "va-opd", "grpo", "sft"}
