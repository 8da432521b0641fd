"""A run that harms its model stops, and that model is exported only by name."""

import json

import pytest
from PIL import Image

from megatron_opdv.run.decline import Change, find_decline, find_lasting_decline
from tests.checkpoint.test_conversion import tensors_of
from tests.data.samples import write_jsonl
from tests.processes import Forked, lines

COLOURS = ["red", "lime", "blue", "yellow"]
HARMFUL = "--lr=0.3", "--lr-warmup-iters=0", "--global-batch-size=4", "--rollouts-per-prompt=2"


def write_rows(folder, name, count, answers=True):
    """Plain colours, each with a speck of its own. The answer is the colour's first letter."""
    records = []
    for index in range(count):
        colour = COLOURS[index % 4]
        image = Image.new("RGB", (32, 32), colour)
        image.putpixel((index, len(name)), (9, 9, 9))
        image.save(folder / f"{name}{index}.png")
        record = {"images": [f"{name}{index}.png"], "problem": "?", "bbox": [8, 8, 24, 24]}
        if answers:
            record["answer"] = colour[0]
        records.append(record)
    return write_jsonl(folder / f"{name}.jsonl", records)


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_model):
    """A folder with a model that is right on every row."""
    root = tmp_path_factory.mktemp("decline")
    paths = "--data-path", write_rows(root, "train", 16), "--save", root / "taught"
    teaching = "--method=sft", "--lr=3e-3", "--train-iters=40", "--global-batch-size=4", "--save-interval=40"
    Forked("train", "--hf-model", tiny_model("qwen3_vl"), *paths, *teaching).ends()
    Forked("export", "--load", root / "taught", "--output", root / "model").ends()
    return root


def train(root, run, rows, *flags):
    paths = "--hf-model", root / "model", "--data-path", rows, "--save", run
    return Forked("train", *paths, "--max-response-length=3", "--train-iters=20", *flags)


@pytest.mark.parametrize(("answers", "evidence"), [(True, "are right"), (False, "with the teacher's view")])
def test_a_run_that_gets_worse_stops_early(root, tmp_path, answers, evidence):
    rows = write_rows(tmp_path, "train", 16, answers)
    said = train(root, tmp_path / "run", rows, *HARMFUL).ends(1)
    assert "clearly getting worse" in said and f"{evidence}, against 16 at the start" in said
    assert len(lines(tmp_path / "run/metrics.jsonl")) <= 8 and not (tmp_path / "run/finished").exists()
    export = "export", "--output", tmp_path / "hf", "--load"
    assert "clearly worse" in Forked(*export, tmp_path / "run").ends(2)
    Forked(*export, max(tmp_path.glob("run/iter_*"))).ends()


def test_a_harmless_run_goes_on_and_warms_up_for_a_sixth_of_its_steps(root, tmp_path):
    rows = write_rows(tmp_path, "train", 16, answers=False)
    train(root, tmp_path / "run", rows, "--train-iters=12", "--global-batch-size=2").ends()
    assert [line["lr"] for line in lines(tmp_path / "run/metrics.jsonl")[:4]] == pytest.approx(
        [0, 1e-6, 2e-6, 2e-6]
    )
    assert all(
        record["agrees"] and record["sound"] for record in lines(tmp_path / "run/probe/step_000012.jsonl")
    )
    Forked("export", "--load", tmp_path / "run", "--output", tmp_path / "hf").ends()


def test_best_is_step_0_where_nothing_beats_it(root, tmp_path):
    run = tmp_path / "run"
    validation = (
        "--valid-data-path",
        write_rows(tmp_path, "test", 8),
        "--eval-interval=2",
        "--keep-best-checkpoint",
    )
    said = train(
        root, run, root / "train.jsonl", *HARMFUL, *validation, "--train-iters=4", "--on-worse=continue"
    )
    assert "is exported only if you name it" in said.ends()
    assert json.loads((run / "best/opdv.json").read_text())["step"] == 0
    assert "held-out rows are right, against 8" in Forked(
        "export", "--load", run, "--output", tmp_path / "hf"
    ).ends(2)
    Forked("export", "--load", run / "best", "--output", tmp_path / "hf").ends()
    start = tensors_of(root / "model")
    assert all(tensor.equal(start[name]) for name, tensor in tensors_of(tmp_path / "hf").items())


@pytest.mark.parametrize(
    ("lost", "gained", "p_value"), [(5, 0, 1 / 32), (8, 2, 56 / 1024), (0, 3, 1), (0, 0, 1)]
)
def test_the_sign_test(lost, gained, p_value):
    assert Change("probe", "correct", 1, 20, 10, lost, gained).p_value == p_value


def test_one_bad_check_is_a_dip_and_two_in_a_row_stop_the_run(tmp_path):
    (tmp_path / "probe").mkdir()
    for step, right in {0: 13, 5: 1, 10: 12, 15: 0, 20: 2}.items():
        records = [{"row": row, "correct": row < right} for row in range(32)]
        write_jsonl(tmp_path / f"probe/step_{step:06d}.jsonl", records)
    assert [step for step in (5, 10, 15, 20) if find_decline(tmp_path, step)] == [5, 15, 20]
    assert [step for step in (5, 10, 15, 20) if find_lasting_decline(tmp_path, step)] == [20]
