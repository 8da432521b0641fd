"""The files of tests/cases, read as their authors meant them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.collection.split import row_keys, split_rows
from megatron_opdv.data.images import load_image
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.evaluation import is_correct
from tests.data.samples import check
from tests.labelling.sources import made, make, read
from tests.processes import run

CASES = Path(__file__).with_name("cases")


def rows_of(path):
    """Return all the rows of a file or a folder in tests/cases."""
    rows = open_set([CASES / path])
    return [rows[index] for index in range(len(rows))]


def pixels_of(row):
    """Return the decoded bytes of a row's first image."""
    return load_image(row.images[0]).tobytes()


@pytest.mark.parametrize(
    ("path", "answers"),
    [
        ("outside/class-label/rows.parquet", ["van", "bicycle"]),
        ("outside/prompt-completion/rows.jsonl", ["B07"]),
        ("outside/two-user-turns/rows.jsonl", ["B07"]),
        ("stress/pandas_chat/rows.csv", ["STOP"]),
    ],
)
def test_answers(path, answers):
    rows = rows_of(path)
    assert [row.answer for row in rows] == answers and answers[0] not in rows[0].problem


@pytest.mark.parametrize("path", ["heic/rows.jsonl", "imagefolder/set", "arrow-folder/set", "webdataset/set"])
def test_other_containers(path):
    assert check(CASES / "outside" / path) == 0


def test_twelve_bit_values_fill_the_range():
    assert np.asarray(load_image(CASES / "outside/dark-16-bit/scan.png")).max() > 200


def test_a_spaced_hyphen_is_no_minus():
    pair = json.loads((CASES / "outside/spaced-hyphen/pairs.jsonl").read_text())
    assert is_correct(pair["response"], pair["answer"], pair["problem"])


def test_a_workbook_gives_numbers_as_shown_and_names_hidden_rows():
    assert {"7 %", "12.35"} <= {row.answer for row in rows_of("stress/formats.xlsx")}
    with pytest.raises(RowError, match=r"row \d+: the row is hidden"):
        rows_of("stress/filtered.xlsx")


def test_a_file_of_rows_beside_the_training_file_is_named():
    with pytest.raises(UserError, match=r"new_rows_march\.jsonl holds rows"):
        rows_of("stress/extra_file")


def test_copies_of_an_image_stay_on_one_side():
    rows = open_set([CASES / "stress/split_copies/rows.jsonl"])
    sides = split_rows(row_keys(rows, range(len(rows))), "80,20")
    training, held_out = ({pixels_of(rows[index]) for index in side} for side in sides)
    assert held_out and not training & held_out


@pytest.mark.parametrize(
    ("path", "count"),
    [
        ("outside/yolo-without-yaml/export", 3),
        ("outside/labelme-json/photos", 2),
        ("outside/coco-in-annotations-folder/annotations/instances_default.json", 2),
        ("outside/coco-in-annotations-folder", 2),
    ],
)
def test_labels_are_read(tmp_path, path, count):
    assert len([label for _, label, _ in made(CASES / path, tmp_path) if label]) == count


def test_a_rotated_box_gives_the_box_around_it(tmp_path):
    assert [90, 30, 110, 170] in [
        box for *_, box in made(CASES / "outside/rotated-boxes/coco.json", tmp_path)
    ]


def test_a_page_of_prose_gives_regions(tmp_path):
    assert make(CASES / "outside/prose-page/page.pdf", tmp_path) == 0 and len(read(tmp_path)) == 3


@pytest.mark.parametrize("path", ["stress/yolo", "stress/yolo/data.yaml"])
def test_a_sources_own_split_is_kept(tmp_path, path):
    assert {label for _, label, _ in made(CASES / path, tmp_path)} <= {"bolt", "nut"}
    training, held_out = ({row["source"][:3] for row in read(tmp_path, name)} for name in ("train", "test"))
    assert (training, held_out) == ({"tra"}, {"val", "tes"})


def test_roboflows_copies_stay_on_one_side_also_under_a_later_split(tmp_path):
    assert make(CASES / "stress/rf_aug/coco.json", tmp_path) == 0
    records = read(tmp_path, "train")
    rows = open_set([tmp_path / "train.jsonl"])
    sides = split_rows(row_keys(rows, range(len(rows))), "80,20")
    groups = [*([records[index] for index in side] for side in sides), read(tmp_path, "test")]
    originals = [{record["source"].partition(".rf.")[0] for record in group} for group in groups]
    assert all(originals) and sum(map(len, originals)) == len(set().union(*originals))


def test_equal_pixels_stay_on_one_side(tmp_path):
    source = CASES / "stress/rf_same_pixels"
    assert make(source / "coco.json", tmp_path) == 0
    training, held_out = (
        {load_image(source / row["source"]).tobytes() for row in read(tmp_path, name)}
        for name in ("train", "test")
    )
    assert held_out and not training & held_out


@pytest.mark.parametrize(
    ("name", "message"), [("coco_fractions", "run from 0 to 1"), ("coco_tail", "that match one file")]
)
def test_boxes_that_would_land_wrongly_are_refused(tmp_path, capsys, name, message):
    assert make(CASES / "stress" / name / "coco.json", tmp_path) == 2
    assert message in capsys.readouterr().err


def test_too_little_memory_for_an_image_gives_a_message(tmp_path):
    limited = "bash", "-c", 'ulimit -v 1500000; exec "$@"', "-", sys.executable
    script = "import sys; from megatron_opdv.cli import main; sys.exit(main())"
    command = [*limited, "-c", script, "data", "make", CASES / "stress/big_png", "--output", tmp_path]
    assert "too large for the memory" in run(command, status=2).stderr


def test_a_folder_whose_images_are_gone_is_not_finished(tmp_path, capsys):
    assert make(CASES / "stress/yolo", tmp_path) == 0
    shutil.rmtree(tmp_path / "images/000")
    assert (
        make(CASES / "stress/yolo", tmp_path) == 2 and "has lost 20 of its images" in capsys.readouterr().err
    )
