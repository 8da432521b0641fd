from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageDraw, ImageFont

from megatron_opdv import cli
from megatron_opdv.data.readers import open_rows
from megatron_opdv.labelling.blobs import blob_boxes
from megatron_opdv.labelling.regions import propose_regions
from tests.labelling.sources import left_out, make, read

WORDS = {"Total": (40, 50), "12.50": (300, 60), "Change": (120, 300)}


def page(scale=1, paper="white", ink="black"):
    """Return an image with three words, and the box of each."""
    image = Image.new("RGB", (500 * scale, 400 * scale), paper)
    font = ImageFont.load_default(26 * scale)
    pen = ImageDraw.Draw(image)
    boxes = []
    for word, (x, y) in WORDS.items():
        pen.text((x * scale, y * scale), word, ink, font)
        boxes.append(pen.textbbox((x * scale, y * scale), word, font))
    return image, sorted(boxes)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=st.nothing()))
def test_blobs_agree_with_a_flood_fill(mask):
    todo, expected = {(int(x), int(y)) for y, x in np.argwhere(mask)}, []
    while todo:
        blob = [todo.pop()]
        for x, y in blob:
            near = {(x + dx, y + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)} & todo
            todo -= near
            blob += near
        xs, ys = zip(*blob, strict=True)
        expected.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1])
    assert sorted(blob_boxes(mask).tolist()) == sorted(expected)


@pytest.mark.parametrize(
    "look", [(1, "white", "black"), (1, "navy", "white"), (1, "#ddd", "#aaa"), (5, "white", "black")]
)
def test_each_word_is_one_region(look):
    image, boxes = page(*look)
    assert np.abs(np.array(sorted(propose_regions(image, 10))) - boxes).max() <= 4 * look[0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 99))
def test_regions_are_small_and_apart(width, height, seed):
    spots = np.random.default_rng(seed).random((height // 9 + 1, width // 9 + 1)) < 0.08
    covered = np.zeros((height, width), int)
    for x1, y1, x2, y2 in propose_regions(Image.fromarray(spots).resize((width, height)), 5):
        assert 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height
        assert (x2 - x1) * (y2 - y1) < width * height / 10
        covered[y1:y2, x1:x2] += 1
    assert covered.max() <= 1


def test_a_folder_of_images(source, out, capsys):
    image, boxes = page()
    (source / "deep").mkdir()
    image.save(source / "deep/a.JPG")
    Image.new("RGB", (99, 99), "grey").save(source / "blank.png")
    for name in ("cut.png", "cut.pdf", "readme.md", "._a.JPG"):
        (source / name).write_text("?")
    assert make(source, out) == 0
    rows = read(out)
    assert np.abs(np.array(sorted(row["bbox"] for row in rows)) - boxes - (-9, -9, 9, 9)).max() <= 4
    assert all(row["source"] == "a.JPG" and "answer" not in row for row in rows)
    assert left_out(out) == {
        "images with no small detail that stands out": 1,
        "files that cannot be read": 2,
        "files that are neither an image nor a PDF": 1,
    }
    said = capsys.readouterr().out
    assert "no answers" in said and "nothing is held out" in said
    assert cli.main(["data", "check", str(out / "train.jsonl")]) == 0


def test_no_image_gets_a_second_red_box(source, out):
    image, _ = page()
    pen = ImageDraw.Draw(image)
    pen.rectangle((400, 300, 440, 340), fill="red")  # no box, but something red
    pen.rectangle((30, 45, 109, 89), outline="red", width=3)
    image.save(source / "one.png")
    pen.rectangle((290, 55, 380, 100), outline="red", width=3)
    image.save(source / "two.png")
    assert make(source, out) == 0
    (row,) = read(out)
    assert row["bbox"] == [27, 42, 113, 93]
    assert Image.open(out / row["images"][0]).tobytes() == Image.open(source / "one.png").tobytes()
    assert "several red boxes" in read(out, "left_out")[0]["reason"]


def test_the_pages_of_a_pdf(source, out):
    (first, boxes), (second, _) = page(), page(ink="blue")
    first.save(source / "a.pdf", save_all=True, append_images=[second], resolution=150, quality=95)
    assert make(source / "a.pdf", out, "--held-out", 0.5) == 0
    assert sorted([row["page"] for row in read(out, name)] for name in ("train", "test")) == [
        [1] * 3,
        [2] * 3,
    ]
    found = sorted(row["bbox"] for row in read(out) if row["page"] == 1)
    assert np.abs(np.array(found) - boxes - (-9, -9, 9, 9)).max() <= 5
    blue = Image.open(out / next(row for row in read(out) if row["page"] == 2)["images"][0])
    red, _, blues = np.array(blue.crop(boxes[0])).mean((0, 1))
    assert blues > red + 20


@pytest.mark.parametrize("rotation", [0, 90])
def test_rows_of_a_pdf_carry_its_text_layer_where_the_ink_is(source, out, rotation):
    with pypdfium2.PdfDocument(Path(__file__).parents[1] / "cases/outside/prose-page/page.pdf") as document:
        document[0].set_rotation(rotation)
        document.save(source / "a.pdf")
    assert make(source / "a.pdf", out, "--no-red-box", "--question", "Why?", "--regions", 1) == 0
    row = open_rows(out / "train.jsonl")[0]
    is_ink = np.array(Image.open(row.images[0]).convert("L")) < 128
    is_covered = np.zeros_like(is_ink)
    for _, box in row.text_lines:
        left, top, right, bottom = map(int, box)
        is_covered[top - 1 : bottom + 2, left - 1 : right + 2] = True
    assert is_covered[is_ink].mean() > 0.95 and is_covered.mean() < 0.6


def test_a_huge_page_is_drawn_smaller(source, out):
    page()[0].save(source / "poster.pdf", resolution=2)
    assert make(source, out, "--regions", 1) == 0
    assert Image.open(out / read(out)[0]["images"][0]).width == 4096


def test_a_source_with_nothing_to_read(source, refused):
    assert "gives no image" in refused(source)
    assert "no file or folder" in refused(source / "absent")
    (source / "a.zip").touch()
    assert "is not a COCO .json file" in refused(source / "a.zip")
