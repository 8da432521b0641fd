"""Rows that are easy to misread. The files in cases/ are model-written and model-labelled."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFont

from megatron_opdv.cli import main
from megatron_opdv.data import sheet
from megatron_opdv.data.boxes import to_pixels
from megatron_opdv.data.images import image_size, load_image
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, positive_sizes, positive_view
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.scoring.answers import is_correct
from tests.data.samples import DEFAULT_VIEWS

CASES = Path(__file__).with_name("cases")
A = str(CASES / "a.png")
CROP = str(CASES / "crop.png")
WALL = "Which colour is the wall?"


@pytest.fixture
def row(tmp_path):
    """A function that writes its keywords to a file as one record, and returns that as a Row."""

    def make(box_format="xyxy", **record):
        (tmp_path / "r.jsonl").write_text(json.dumps(record))
        return open_rows(tmp_path / "r.jsonl", box_format)[0]

    return make


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("numbered_images.jsonl", f"<image> {WALL}"),
        ("parts_with_value_key.jsonl", f"<image>{WALL}"),
        ("options_in_columns.tsv", f"<image>\n{WALL}\nA. red\nB. blue\nC. green\nD. white"),
    ],
)
def test_these_are_read(name, problem):
    (row,) = open_rows(CASES / name)
    assert (row.problem, row.images) == (problem, (Path(A),))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("video_row.jsonl", ["`videos` is not supported"]),
        ("grounding_placeholders.jsonl", ["<ref-object> is a placeholder"]),
        ("no_row_has_an_image.jsonl", ["no row has an image", "--column images=img_path"]),
        (
            "unknown_image_field.jsonl",
            ["--column images=full_image_path", "ignored: 'full_image_path', 'crop_"],
        ),
    ],
)
def test_these_are_refused_with_the_cause(capsys, name, said):
    assert main(["data", "check", str(CASES / name)]) == 2
    output = "".join(capsys.readouterr())
    assert all(each in output for each in said) and "--positive-view original" not in output


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_flag_maps_columns_in_every_format(tmp_path, suffix):
    record, path = {"Ask": WALL, "File name": A, "image": "an id", "Label": "blue"}, tmp_path / f"r.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), path)
    else:
        path.write_text(
            json.dumps(record) if suffix == "jsonl" else f"{','.join(record)}\n{','.join(record.values())}"
        )
    (row,) = open_rows(path, column=["problem=ask", "images=File name", "answer=Label"])
    assert (row.problem, row.images, row.answer) == (f"<image>\n{WALL}", (Path(A),), "blue")
    with pytest.raises(UserError, match="has no column 'photo'"):
        open_rows(path, column=["problem=ask", "images=photo"])
    with pytest.raises(UserError, match="--column 'images=File name'"):
        open_rows(path, column=["problem=ask"]).refuse_without_images(always=False)


@pytest.mark.parametrize(
    "options",
    [
        {"options": ["red", "blue"]},
        {"choices": "['red', 'blue']"},
        {"options": {"B": "blue", "A": "red"}},
        {"options": ["(A) red", "(B) blue"]},
        {"Option A": "red", "Option B": "blue", "Option C": ""},
        {"options": ["red", "blue"], "question": "Which?\nA. red\nB. blue"},
    ],
)
def test_options_reach_the_prompt_once(row, options):
    got = row(**{"question": "Which?", "image": A, "answer": "B"} | options)
    assert got.problem == "<image>\nWhich?\nA. red\nB. blue" and is_correct("blue", got.answer, got.problem)


def test_numbered_images_keep_their_order(row):
    both = {"image_1": A, "image_2": CROP, "image_3": None}
    assert (
        row(question="<image 1>, <image_2> or <image 1>?", **both).problem == "<image>, <image> or image 1?"
    )
    swapped = row(question="Is <image 2> in <image 1>?", **both)
    assert swapped.problem == "image 1: <image>\nimage 2: <image>\nIs image 2 in image 1?"
    assert swapped.images == (Path(A), Path(CROP))
    assert "<bbox>" in row(question="Answer in <bbox></bbox> tags.", image=A).problem


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"question": "<image 2>?"}, "names <image 2>"),
        ({"question": "<audio>Who speaks?"}, "<audio> is not supported"),
        ({"answer": "It is at <bbox>."}, "<bbox> is a placeholder"),
        ({"options": ["red", "blue"], "answer": 1}, "write its letter"),
        ({"a": "red", "b": "blue", "d": "green"}, "option D follows an empty one"),
        ({"options": "red or blue"}, "a list of 2 to 26"),
        ({"question": "why " * 5_000_000}, "20,000,000 characters"),
        ({"bbox": [0.5, 0.5, 0.2, 0.2]}, "cxcywh-1 for a centre and a size, as YOLO has"),
    ],
)
def test_what_cannot_be_read_is_a_bad_row(row, record, said):
    with pytest.raises(RowError, match=said):
        row(**{"question": "?", "image": A} | record)


@settings(derandomize=True, max_examples=50)
@given(*[st.integers(2, 400)] * 4)
def test_a_centre_gives_the_crop_of_its_corners(x, y, width, height):
    centre, size = (x + width / 2, y + height / 2, width, height), (800, 1600)
    for units, scales in ("", (1, 1)), ("-1", size), ("-1000", (0.8, 1.6)):
        box = tuple(value / scale for value, scale in zip(centre, scales * 2, strict=True))
        if units != "-1000" or max(box) > 1.5:
            assert to_pixels(box, f"cxcywh{units}", lambda: size, "") == pytest.approx(
                (x, y, x + width, y + height)
            )


def test_the_teachers_sizes_are_known_without_decoding(row):
    for record in {"bbox": [10, 20, 11, 60]}, {"teacher_images": [CROP]}, {"teacher_images": [CROP, A]}:
        got = row(question="?", images=[A, CROP], **record)
        for name in ("zoom", "repeat", "original"):
            sizes = positive_sizes(name, got, [image_size(each) for each in got.images])
            assert sorted(sizes) == sorted(each.size for each in positive_view(name, Sample(got)).images)


def test_thin_and_many_paged_images_are_refused_by_their_header(tmp_path):
    Image.new("L", (1_000_000, 1)).save(tmp_path / "thin.png")
    pages = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    for name in ("pages.tiff", "frames.gif", "frames.webp"):
        pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
    for path in list(tmp_path.iterdir()):
        with pytest.raises(RowError, match="too thin" if path.stem == "thin" else "several pages"):
            image_size(path)
    pages[0].save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=pages[1:])
    assert load_image(tmp_path / "camera.jpg").getpixel((4, 4))[0] > 200


def test_the_sheet_draws_the_box(tmp_path):
    Image.new("RGB", (480, 480), "white").save(tmp_path / "w.png")
    (tmp_path / "r.jsonl").write_text(
        json.dumps({"question": "墙是什么颜色", "image": "w.png", "bbox": [100, 200, 300, 400]})
    )
    picture = np.asarray(sheet.contact_sheet(open_rows(tmp_path / "r.jsonl"), [0], DEFAULT_VIEWS))
    ys, xs = (picture == (0, 255, 0)).all(-1).nonzero()
    # The picture is 230 pixels wide, within a border of 5, and the line lies just outside the box.
    assert (xs.min() - 8, ys.min() - 48, xs.max() - 8, ys.max() - 48) == (52, 100, 149, 197)


@pytest.mark.parametrize(("text", "language"), [("墙色", "zh-cn"), ("жд", "ru")])
def test_the_sheet_never_draws_squares(text, language):
    caption, font = sheet._legible(f"row 0: {text}", ImageFont.load_default(13))
    if shutil.which("fc-list") and subprocess.check_output(["fc-list", f":lang={language}"]):
        assert text in caption and bytes(font.getmask(text[0])) != bytes(font.getmask(text[1]))
    else:
        assert caption == "row 0: (no installed font has this question's characters)"
