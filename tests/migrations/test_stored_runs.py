"""Runs that earlier releases stored resume to the same losses, and export."""

import json

import pytest
from safetensors import safe_open

from megatron_opdv.checkpoint.export import export
from tests.checkpoint.test_conversion import tensors_of
from tests.processes import Forked, lines


def losses(path):
    return [line["loss"] for line in lines(path)]


def snapshot(folder):
    """Return the content and the modification time of every file under `folder`."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def first_release_command(folder):
    return [
        "train",
        f"--hf-model={folder}/model",
        f"--data-path={folder}/data/rows.jsonl",
        f"--save={folder}/run",
        f"--replay-rollouts={folder}/rollouts",
        "--lr=3e-3",
        "--lr-warmup-iters=0",
    ]


def test_a_run_on_degraded_images_exports_and_loads_but_does_not_resume_on_clean_ones(first_release):
    stored = first_release
    for path in [stored / "run/config.json", *stored.glob("run/iter_*/opdv.json")]:
        record = json.loads(path.read_text())
        record["identity"]["student_view"] = "degrade"
        path.write_text(json.dumps(record))
    before = snapshot(stored / "run")
    assert "--student-view degrade, which is gone" in Forked(*first_release_command(stored)).ends(2)
    assert snapshot(stored / "run").items() >= before.items()

    Forked("export", "--load", stored / "run", "--output", stored / "hf").ends()
    Forked(*first_release_command(stored), f"--load={stored}/run", f"--save={stored}/next").ends()
    assert losses(stored / "next/metrics.jsonl")


def test_a_run_of_the_first_release_exports_reports_and_resumes(first_release):
    stored = first_release
    Forked("export", "--load", stored / "run", "--output", stored / "hf").ends()
    assert tensors_of(stored / "hf").keys() == tensors_of(stored / "model").keys()
    Forked("report", stored / "run").ends()
    assert "Resuming" in Forked(*first_release_command(stored)).ends()
    assert losses(stored / "run/metrics.jsonl") == pytest.approx(losses(stored / "metrics.jsonl"), rel=1e-3)


@pytest.mark.parametrize(
    ("release", "name", "held_out"),
    [
        ("second_release", "full", [2, 4, 8]),
        ("second_release", "adapters", [2, 4, 8]),
        ("third_release", "full", [6, 7]),
    ],
)
def test_a_stored_run_keeps_its_split_resumes_and_exports(request, release, name, held_out):
    stored = request.getfixturevalue(release)
    run = stored / name
    paths = "--hf-model", stored / "model", "--data-path", stored / "data/rows.jsonl", "--save", run
    Forked("train", "--config", run / "settings.yaml", *paths).ends()
    assert [record["row"] for record in lines(run / "validation/step_000002.jsonl")] == held_out
    assert not list(run.glob("validation/earlier_*"))  # the stored scores were known to be of these rows
    assert losses(run / "metrics.jsonl") == pytest.approx(losses(stored / f"{name}_metrics.jsonl"), rel=1e-3)
    assert Forked("export", "--load", run, "--output", stored / "hf").ends() == f"Wrote {stored / 'hf'}.\n"


@pytest.mark.parametrize(
    ("release", "name", "safe_split"),
    [
        ("first_release", "run", ""),
        ("second_release", "full", ""),
        ("second_release", "adapters", ""),
        ("third_release", "full", "70,30"),
    ],
)
def test_a_stored_checkpoint_exports_with_no_write_to_its_run(request, tmp_path, release, name, safe_split):
    stored = request.getfixturevalue(release)
    before = snapshot(stored)
    export(stored / name, tmp_path / "hf")
    assert snapshot(stored) == before
    exported = tensors_of(tmp_path / "hf")
    source = tensors_of(stored / "model")
    assert exported.keys() == source.keys()
    assert any(not exported[key].equal(source[key]) for key in source)
    with safe_open(tmp_path / "hf/model.safetensors", "pt") as file:
        assert file.metadata()["opdv_split"] == safe_split


@pytest.mark.parametrize("file", ["config.json", "iter_0000001/opdv.json", "model/opdv_tensors.json"])
def test_a_newer_format_is_refused(first_release, file):
    path = first_release / "run" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "has format version 99" in Forked(*first_release_command(first_release)).ends(2)
