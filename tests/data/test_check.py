"""The check of a row, and what `opdv data check` reports with no model."""

import numpy as np
import pytest
from PIL import Image

from megatron_opdv.cli import main
from megatron_opdv.data.check import check_rows
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, negative_view, positive_view
from tests.data.samples import check, noise

pytestmark = pytest.mark.fast


def test_the_cheap_check_finds_what_the_method_needs_and_decodes_nothing(data):
    kinds = [
        {"images": "cut.png"},
        {"images": "gone.png"},
        {"bbox": [500, 0, 600, 9]},
        {"bbox": None},
        {"answer": None},
        {"teacher_images": "gone.png"},
        {"negative_images": "gone.png"},
        {"problem": None},
        {"teacher_images": "a.png", "bbox": [500, 0, 600, 9]},
        {"images": None, "bbox": None, "problem": "2 + 2?"},
    ]
    rows = open_rows(data(*kinds * 120))
    for zoom, answer, bad in [(True, False, {1, 2, 3, 5, 6, 7}), (False, True, {1, 4, 6, 7})]:
        faults = check_rows(rows, needs_zoom=zoom, needs_answer=answer)
        assert [fault.index for fault in faults] == [n for n in range(1200) if n % 10 in bad]
        assert all(fault.message.startswith(f"{rows.path}, line {fault.index + 1}: ") for fault in faults)


def test_every_fault_is_listed_and_the_good_rows_are_still_dumped(data, tmp_path, capsys):
    path = data({"images": "cut.png"}, {}, {"bbox": [0.1, 0.1, 0.5, 0.5]})
    assert check(path, "--dump-views", tmp_path / "views") == 2
    first, second, last = capsys.readouterr().err.splitlines()
    assert first.startswith(f"{path}, line 1: image") and "cut short" in first
    assert second.startswith(f"{path}, line 3: bbox") and last.startswith("error: 2 of 3 rows")
    assert [folder.name for folder in (tmp_path / "views").iterdir()] == ["1"]


def test_dumped_views_are_those_of_the_first_step(data, tmp_path):
    path, folder = data({}, {}), tmp_path / "views"
    assert check(path, "--dump-views", folder) == 0
    sample = Sample(open_rows(path)[1])
    positive = positive_view("zoom", sample)
    expected = {
        "student.png": noise(120, 80),
        "positive.png": noise(120, 80).crop((10, 20, 50, 50)).resize((80, 60), Image.Resampling.LANCZOS),
        "negative.png": negative_view("mask", sample, positive, seed=1234, step=1).images[0],
    }
    assert {file.name: Image.open(file).copy() for file in (folder / "1").iterdir()} == expected
    assert check(path, "--dump-views", folder, "--positive-view", "repeat", "--negative-view", "none") == 0
    assert {file.name for file in (folder / "1").iterdir()} == {
        "student.png",
        "positive.png",
        "positive_1.png",
    }


def test_the_demo_is_clean_data(tmp_path, capsys):
    assert main(["data", "demo", str(tmp_path), "--seed", "3"]) == 0
    assert check(tmp_path / "test.jsonl") == 0
    assert "note:" not in capsys.readouterr().out


def test_the_contact_sheet_shows_the_views(data, tmp_path):
    image = Image.new("RGB", (120, 120), (0, 0, 255))
    image.paste((255, 0, 0), (0, 0, 60, 60))
    path = data({"bbox": [0, 0, 60, 60], "problem": "颜色?"}, {"images": "gone.png"})
    image.save(tmp_path / "a.png")
    assert check(path, "--contact-sheet", tmp_path / "new/sheet.png") == 2
    sheet = np.asarray(Image.open(tmp_path / "new/sheet.png"))
    red, blue = ((sheet == colour).all(axis=2).sum() for colour in [(255, 0, 0), (0, 0, 255)])
    assert red / blue == pytest.approx((1 / 4 + 1 + 2 / 3) / (3 / 4), rel=0.05)


def test_notes_point_at_what_is_legal_but_suspicious(data, tmp_path, capsys):
    Image.new("L", (1600, 1100)).save(tmp_path / "large.png")
    text_only = {"images": None, "bbox": None, "problem": "Why?", "imgs": "a.png"}
    path = data(
        text_only, {"bbox": [50, 50, 10, 20]}, {"bbox": [9, 9, 200, 50]}, *[{"images": "large.png"}] * 10
    )
    assert check(path) == 0
    output = capsys.readouterr().out
    for part in ("1 row has no image", "corners swapped", "partly outside", "xyxy-1000?", "ignored: 'imgs'"):
        assert part in output
    assert check(data({})) == 0 and "note:" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--negative-view", "msk"], "Choose from blur, mask"),
        (["--teacher-max-pixels", "99"], "without --hf-model"),
        (["--max-pixels", "99"], "without --hf-model"),
        (["--contact-sheet", "sheet"], "must end in .png"),
        (["--dump-views", "a.png"], "cannot write"),
    ],
)
def test_wrong_flags(flags, cause, data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check(data({}), *flags) == 2
    assert cause in capsys.readouterr().err
