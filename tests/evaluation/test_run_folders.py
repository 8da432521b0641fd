"""eval, diagnose and report on a folder that the trainer wrote, and eval through vLLM."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megatron_opdv.cli import main
from tests.evaluation.diagnosis.test_diagnose import noise
from tests.processes import Forked
from tests.rollout.conftest import fake_server  # noqa: F401
from tests.rollout.fake_server import CHAT
from tests.rollout.real_server import RealServer, needs_vllm, write_model


def opdv(*arguments):
    """Run a command in this process, and check that it succeeds."""
    assert main([str(argument) for argument in arguments]) == 0


def train(model, folder):
    """Train two steps, large enough to change the greedy responses.

    Returns `folder`, which then holds the rows in d.jsonl, the run in run/ and its export in hf/.
    """
    lines = []
    for index in range(3):
        noise(64, 64, seed=index).save(folder / f"{index}.png")
        row = {"images": [f"{index}.png"], "problem": "<image>What?", "bbox": [4, 4, 30, 30], "answer": "7"}
        lines.append(json.dumps(row) + "\n")
    (folder / "d.jsonl").write_text("".join(lines))

    flags = "--train-iters 2 --global-batch-size 2 --rollouts-per-prompt 2 --max-response-length 6 --lr 3e-2"
    flags += " --lr-warmup-iters 0 --max-pixels 1024 --negative-view blur"
    paths = ["--hf-model", model, "--data-path", folder / "d.jsonl", "--save", folder / "run"]
    Forked("train", *paths, *flags.split()).ends()
    opdv("export", "--load", folder / "run", "--output", folder / "hf")
    return folder


@pytest.fixture(scope="module")
def base(tiny_model):
    return tiny_model("qwen3_5", tied=True)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    return train(base, tmp_path_factory.mktemp("trained"))


def responses(trained, output, *arguments):
    """Run `opdv eval` on the training rows, and return each model's responses as token ids.

    `arguments` are the models, followed by any flags.
    """
    flags = ["--data-path", trained / "d.jsonl", "--max-response-length", 6, "--output", output]
    opdv("eval", *flags, "--hf-model", *arguments)
    results = json.loads((output / "results.json").read_text())
    by_model = []
    for model in results["models"].values():
        journal = next((output / model["folder"]).glob("d-*.jsonl"))
        lines = journal.read_text().splitlines()
        by_model.append([json.loads(line)["response_ids"] for line in lines])
    return by_model


def test_a_run_answers_as_its_export_does_under_its_own_image_limits(base, trained, tmp_path):
    before, after = responses(trained, tmp_path / "runs", base, trained / "run")
    assert [before, after] == responses(trained, tmp_path / "hf", base, trained / "hf", "--max-pixels", 1024)
    assert [after] == responses(trained, tmp_path / "alone", trained / "hf")
    opdv("export", "--load", trained / "run", "--output", tmp_path / "source", "--source-image-limits")
    assert before != after != responses(trained, tmp_path / "full", tmp_path / "source")[0]
    assert responses(trained, tmp_path / "step", trained / "run/iter_0000002") == [after]
    assert responses(trained, tmp_path / "runs", trained / "run", "--weights", "teacher") != [after]
    assert not list((tmp_path / "runs").glob(".*"))


def test_diagnose_takes_the_runs_settings(trained, tmp_path):
    opdv(
        "diagnose",
        "--hf-model",
        trained / "run",
        "--data-path",
        trained / "d.jsonl",
        "--output",
        tmp_path,
        "--limit",
        1,
        "--max-response-length",
        2,
    )
    settings = json.loads((tmp_path / "diagnosis.json").read_text())["settings"]
    assert (settings["max_pixels"], settings["negative_view"]) == (1024, "blur")


def test_the_trainers_files_fill_the_report(trained):
    page = (trained / "run/report.html").read_text()
    first = json.loads((trained / "run/rollouts/step_000001.jsonl").read_text().splitlines()[0])
    assert all(f'data-margin="{margin:+.2f}"' in page for margin in first["margins"])
    assert page.count("<img") == 2 * 2 * 3 and "Trust fraction by step" in page and "Rollouts" in page


def test_a_server_answers_for_a_run_only_once_it_has_the_runs_weights(base, trained, fake_server, tmp_path):  # noqa: F811
    server = fake_server()
    responses(trained, tmp_path / "a", base, "--rollout-url", server.url)
    assert not server.files and [body["temperature"] for body in server.bodies(CHAT)[1:]] == [0] * 3
    server.calls.clear()
    responses(trained, tmp_path / "a", trained / "run", "--rollout-url", server.url)
    calls = [path for path, _ in server.calls if path in (CHAT, "/collective_rpc")]
    assert calls == [CHAT, "/collective_rpc", CHAT, CHAT, CHAT]  # the first is the check of its prompt
    (pushed,) = server.files
    for name, tensor in load_file(trained / "hf/model.safetensors").items():
        assert torch.equal(pushed[name], tensor)
    # The run's weights are still there, and must not pass for the base model's.
    flags = ["--data-path", trained / "d.jsonl", "--output", tmp_path / "b", "--rollout-url", server.url]
    assert main(["eval", "--hf-model", str(base), *map(str, flags)]) == 2


def test_a_run_with_no_checkpoint_is_refused(trained, tmp_path, capsys):
    shutil.copy(trained / "run/metrics.jsonl", tmp_path)
    assert main(["eval", "--hf-model", str(tmp_path)]) == 2 and "no checkpoint yet" in capsys.readouterr().err


@pytest.mark.slow
@needs_vllm
def test_real_vllm_gives_the_embedded_engines_responses(tmp_path):
    base = write_model(tmp_path / "base", "qwen3_vl", tied=True)
    models = [train(base, tmp_path) / "run", base]
    with RealServer(base, tmp_path / "vllm.log", "--max-model-len", "512") as server:
        served = responses(tmp_path, tmp_path / "out", *models, "--rollout-url", server.url)
    assert served == responses(tmp_path, tmp_path / "out", *models) and served[0] != served[1]
