"""What student, teacher and user see of a labelled box, and where a source's own names put it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageFont

from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, positive_view
from megatron_opdv.labelling.marks import drawn_boxes, frame_around, save_marked
from tests.data.samples import seeded
from tests.labelling.sources import left_out, made, make, photo, read, voc, yolo


def is_red(image):
    """Return [height, width], true where a pixel is clearly red."""
    red, green, blue = np.moveaxis(np.asarray(image.convert("RGB"), int), 2, 0)
    return red - np.maximum(green, blue) > 120


def test_the_teachers_crop_holds_the_red_box_and_the_sheet_shows_it(source, out):
    made(voc(source, {"a.png": [("cat", (40, 30, 120, 80))]}), out)
    (crop,) = positive_view("zoom", Sample(open_rows(out / "train.jsonl")[0])).images
    assert len(drawn_boxes(crop)) == 1
    student = Image.open(out / "sheet.png").crop((0, 0, 250, 300))
    assert is_red(student).sum() > 2 * (80 + 50) * 2


@seeded(40)
@given(st.integers(14, 40), st.integers(0, 2), st.sampled_from([400, 1600]))
def test_the_red_line_covers_no_text(tmp_path_factory, size, line, width):
    page = Image.new("RGB", (width, 300), "white")
    draw = ImageDraw.Draw(page)
    font = ImageFont.load_default(size)
    for number in range(3):
        draw.text((10, 10 + 1.5 * size * number), "the model is here", "black", font)
    box = draw.textbbox((10 + draw.textlength("the ", font), 10 + 1.5 * size * line), "model", font)
    path = tmp_path_factory.mktemp("marked") / "page.png"
    save_marked(page, frame_around(page, box), path)
    red = is_red(Image.open(path))
    assert red.any() and not (red & (np.asarray(page.convert("L")) < 128)).any()


@pytest.mark.parametrize("names", [("Train", "Validation"), ("train", "validation"), ("train", "val")])
def test_every_spelling_of_a_split_is_read_and_kept(source, out, names):
    yolo(source, {"a.png": [("cat", (10, 20, 50, 60))]}, f"images/{names[0]}")
    paths = "\n".join(f"{name}: images/{name}" for name in names)
    settings = yolo(source, {"b.png": [("cat", (10, 20, 50, 60))]}, f"images/{names[1]}", paths)
    assert make(settings, out) == 0
    assert [[row["source"] for row in read(out, name)] for name in ("train", "test")] == [
        ["a.png"],
        ["b.png"],
    ]


@pytest.mark.parametrize(("view", "box"), [("stored", [60, 10, 100, 50]), ("upright", [6, 33.33, 30, 100])])
def test_yolo_boxes_on_a_turned_photo_need_their_view(source, out, tmp_path, view, box):
    settings = yolo(source, {name: [("cat", (10, 20, 50, 60))] for name in ("a.jpg", "b.jpg")})
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn clockwise
    photo(source / "images/train/a.jpg", exif=exif)
    assert [name for name, *_ in made(settings, out)] == ["b.jpg"] and "--boxes-on" in str(left_out(out))
    assert made(settings, tmp_path / "told", "--boxes-on", view)[0] == ("a.jpg", "cat", box)


def test_labels_in_a_format_that_is_not_read_are_never_ignored_silently(source, out, refused):
    photo(source / "a.png")
    (source / "notes.csv").write_text("file,x,y\na.png,3,4\n")
    assert "seems to hold labels" in refused(source)
    assert "seems to hold labels" not in refused(source, "--ignore-labels", "--boxes-on=stored")
