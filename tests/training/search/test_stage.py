"""The search within a run: what it stores, and what a resume and another layout make of it."""

import json

import pytest

from megatron_opdv.cli import main
from megatron_opdv.run.found_crops import Crop
from megatron_opdv.training.search.finder import CropFinder
from tests.data.samples import write_jsonl
from tests.processes import Forked, lines
from tests.training.test_sharp import losses, write_large_rows

# A random model is hardly moved by any crop, so every divergence passes here, but on row 1 none does.
LENIENT = """
from megatron_opdv.training.search import candidates, finder
finder.MIN_DIVERGENCE, finder.ANSWER_TOKENS, candidates.GRIDS = 0, 2, (2,)
find = finder.CropFinder.find
def noted_find(self, row):
    with open(__file__ + ".rows", "a") as file:
        print(row.index, file=file)
    return None if row.index == 1 else find(self, row)
finder.CropFinder.find = noted_find
"""


@pytest.fixture
def train(flags, tmp_path):
    """train(name, ...) runs two steps on four rows with no box, and returns the rows that it searched."""
    path = write_large_rows(tmp_path, "rows.jsonl", {}, {}, {}, {})
    (tmp_path / "lenient.py").write_text(LENIENT)

    def run(name, *more, ranks=0):
        searched = tmp_path / "lenient.py.rows"
        searched.write_text("")
        search = "--positive-view=search", "--max-pixels=4096", "--plugin", tmp_path / "lenient.py"
        command = flags(tmp_path / name, "--data-path", path, "--train-iters=2", *search, *more)
        Forked(*(command if ranks else ["train", *command]), ranks=ranks).ends()
        return sorted(map(int, searched.read_text().split()))

    return run


def test_a_searched_run_resumes_and_trains_as_its_crops_do_as_boxes(train, flags, tmp_path):
    assert train("whole") == [0, 1, 2, 3]
    found = lines(tmp_path / "whole/search/crops.jsonl")
    boxes = [record["crop"] and record["crop"]["box"] for record in found]
    assert any(boxes) and boxes[1] is None and (tmp_path / "whole/search/sheet.png").exists()

    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/stop").touch()
    assert train("cut") == [0] and not (tmp_path / "cut/metrics.jsonl").exists()
    (tmp_path / "cut/stop").unlink()
    with (tmp_path / "cut/search/crops.jsonl").open("a") as journal:
        journal.write('{"row": 1, "cr')
    assert train("cut", "--exit-interval=1") == [1, 2, 3]
    assert train("cut") == []
    assert lines(tmp_path / "cut/search/crops.jsonl") == found

    records = [row | {"bbox": box} for row, box in zip(lines(tmp_path / "rows.jsonl"), boxes, strict=True)]
    boxed = "--data-path", write_jsonl(tmp_path / "boxed.jsonl", records), "--max-pixels=4096"
    Forked("train", *flags(tmp_path / "boxed", *boxed, "--train-iters=2")).ends()
    for other in "cut", "boxed":
        assert losses(tmp_path / other) == pytest.approx(losses(tmp_path / "whole"), rel=1e-6)


@pytest.mark.slow
def test_a_row_with_no_crop_and_no_sharper_view_is_left_out(train, tmp_path):
    train("run", "--teacher-max-pixels=4096", "--train-iters=3")
    found = lines(tmp_path / "run/search/crops.jsonl")
    cropped = {record["row"] for record in found if record["crop"]}
    assert found[1] == {"row": 1, "crop": None, "left_out": True}
    trained = set()
    for path in tmp_path.glob("run/rollouts/*.jsonl"):
        trained.update(record["row"] for record in lines(path))
    assert trained == cropped


@pytest.mark.slow
def test_two_ranks_find_the_same_crops(train, tmp_path):
    train("one")
    assert train("two", "--tensor-model-parallel-size=2", ranks=2) == [0, 1, 2, 3]
    one, two = (lines(tmp_path / name / "search/crops.jsonl") for name in ("one", "two"))
    assert one == two


@pytest.mark.slow
def test_the_diagnosis_shows_its_teacher_the_found_crop(tiny_model, tmp_path, monkeypatch):
    path = write_large_rows(tmp_path, "rows.jsonl", {}, {})
    boxed = write_large_rows(tmp_path, "boxed.jsonl", {"bbox": [9, 9, 90, 70]}, {})
    crop = Crop((9, 9, 90, 70), "grid", 1, 1)
    monkeypatch.setattr(CropFinder, "find", lambda self, row: None if row.index else crop)
    results = []
    for rows, view in (path, "search"), (boxed, "auto"):
        flags = f"--hf-model={tiny_model('qwen3_vl')} --data-path={rows} --output={tmp_path / view}"
        sizes = "--max-pixels=4096 --max-response-length=3 --rollouts-per-prompt=2"
        assert main(["diagnose", *flags.split(), *sizes.split(), f"--positive-view={view}"]) == 0
        results.append(json.loads((tmp_path / view / "diagnosis.json").read_text())["ratios"])
    assert results[0] == results[1]
