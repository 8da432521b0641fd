import json
import os

import pytest

from megatron_opdv.config.parser import read_config_file
from megatron_opdv.tuning.recipe import RECIPE_FILE
from tests.data.samples import noise
from tests.processes import ROOT, lines, run
from tests.rollout.samples import write_rows


@pytest.fixture
def own(tmp_path, tiny_model):
    """A folder of rows, and flags that put a small model in the real one's place."""
    rows = write_rows(tmp_path / "my rows")
    text = "".join(
        json.dumps(json.loads(line) | {"answer": "7"}) + "\n" for line in rows.read_text().splitlines()
    )
    rows.write_text("".join(text.splitlines(True)[:5]))
    rows.with_name("test.jsonl").write_text("".join(text.splitlines(True)[5:]))
    return rows.parent, f"--hf-model={tiny_model('smolvlm')}", "--train-iters=2", "--global-batch-size=2"


def test_own_data_runs_from_any_folder(own, tmp_path):
    script, variables = ["bash", ROOT / "examples/own_data.sh"], os.environ | {"OUT": "my run", "SEED": "5"}
    assert "has no train.jsonl" in run([*script, "elsewhere"], 2, cwd=tmp_path).stderr
    assert "points (95% interval" in run([*script, "my rows", *own[1:]], cwd=tmp_path, env=variables).stdout
    settings = json.loads((tmp_path / "my run/config.json").read_text())["settings"]
    recipe = read_config_file(RECIPE_FILE)
    assert (settings["seed"], settings["lr"], settings["method"]) == (5, recipe["lr"], recipe["method"])
    assert json.loads((tmp_path / "my run/result.json").read_text())["rows"] > 0
    assert (tmp_path / "my run/hf/model.safetensors").exists()


@pytest.mark.slow
def test_own_data_exports_the_run_that_save_names_and_loses_no_file(own, tmp_path):
    command = ["bash", ROOT / "examples/own_data.sh", *own, "--save", tmp_path / "mine"]
    run(command, cwd=tmp_path)
    first = (tmp_path / "mine/hf/model.safetensors").read_bytes()
    (tmp_path / "mine/hf/notes.txt").write_text("mine")
    run([*command, "--train-iters=4"], cwd=tmp_path)
    assert (tmp_path / "mine/hf/notes.txt").read_text() == "mine" and not (tmp_path / "runs").exists()
    assert (tmp_path / "mine/hf/model.safetensors").read_bytes() != first
    assert (tmp_path / "mine/hf.earlier_1/model.safetensors").read_bytes() == first


def test_own_data_makes_rows_from_annotations_and_keeps_their_labels(own, tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(3):
        noise(64, 48, index).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"images/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [bolt]\n")
    question, script = "Which part's in the red box? $(x)", ["bash", ROOT / "examples/own_data.sh"]
    flags = own[1], "--global-batch-size=2", "--question", question, "--epochs", "1", "--held-out=0.3"
    run([*script, "data.yaml", *flags], cwd=tmp_path, env=os.environ | {"OUT": "out"})
    made = lines(tmp_path / "out/data/train.jsonl")
    assert [(row["problem"], row["answer"]) for row in made] == [(f"<image>\n{question}", "bolt")] * 2
    assert len(lines(tmp_path / "out/metrics.jsonl")) == 1 and (tmp_path / "out/hf/config.json").exists()
    assert "--question has no effect" in run([*script, "out/data", *flags], 2, cwd=tmp_path).stderr
