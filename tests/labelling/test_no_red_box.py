"""`opdv data make --no-red-box`."""

import json

import pytest
from PIL import Image, ImageDraw

from megatron_opdv import cli
from megatron_opdv.labelling.questions import SEVERAL_ANSWERS
from tests.labelling.sources import EXPECTED, files, left_out, made, make, read, voc
from tests.labelling.test_bare_images import page

QUESTION = ("--question", "Which animal is in the box?")
CATS = {"a.png": [("cat", (10, 20, 50, 60)), ("Cat", (120, 70, 181, 101))]}


def pixels(path):
    """Return an image file's decoded bytes."""
    return Image.open(path).tobytes()


def test_the_student_sees_the_photo_as_it_is_and_the_rows_are_the_same(source, out, tmp_path, capsys):
    assert len(made(voc(source, CATS), out, "--no-red-box", *QUESTION)) == 2
    assert "red box" not in capsys.readouterr().out
    assert {pixels(out / row["images"][0]) for row in read(out)} == {pixels(source / "a.png")}
    assert cli.main(["data", "check", str(out / "train.jsonl")]) == 0

    made(source, tmp_path / "marked", *QUESTION)
    assert read(out) == read(tmp_path / "marked")
    assert pixels(tmp_path / "marked" / read(out)[0]["images"][0]) != pixels(source / "a.png")


def test_a_photo_whose_boxes_have_different_answers_is_left_out(source, out):
    assert made(voc(source), out, "--no-red-box", *QUESTION) == EXPECTED[2:]
    assert left_out(out) == {SEVERAL_ANSWERS: 1}
    assert read(out, "left_out")[0]["detail"] == f"{source / 'a.png'}: 'cat' and 'dog'"
    assert len(files(out / "images")) == 1


def test_a_bare_image_stays_unmarked_and_its_own_red_boxes_do_no_harm(source, out, capsys):
    image, _ = page()
    pen = ImageDraw.Draw(image)
    pen.rectangle((30, 45, 109, 89), outline="red", width=3)
    pen.rectangle((290, 55, 380, 100), outline="red", width=3)
    image.save(source / "form.png")
    assert make(source, out, "--no-red-box", "--question", "What is the total?") == 0
    assert {pixels(out / row["images"][0]) for row in read(out)} == {image.tobytes()}
    assert not any("category" in row for row in read(out))
    assert "a crop may not hold its answer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "the default question asks"),
        (("--hf-model", "no/such/folder"), "the questions that --hf-model writes"),
        (("--question", "What is in the Red  Box?"), "'Red  Box'"),
        (("--question", "Read the text in the bounding box."), "'bounding box'"),
        (("--question", "What is outlined in red?"), "'outlined in red'"),
        (("--question", "红框里是什么?"), "'红框'"),
    ],
)
def test_a_question_about_the_missing_box_is_refused(flags, cause, source, out, refused):
    message = refused(voc(source), "--no-red-box", *flags)
    assert cause in message
    assert "Give a --question that says what to look for" in message
    assert not out.exists()


def test_a_folder_keeps_its_kind_of_image(source, out, refused):
    made(voc(source, CATS), out, "--no-red-box", *QUESTION)
    assert "--no-red-box True, not False" in refused(source, *QUESTION)


def test_a_folder_from_before_the_flag_has_red_boxes(source, out, refused, capsys):
    made(voc(source, CATS), out, *QUESTION)
    record = json.loads((out / "make.json").read_text())
    del record["settings"]["--no-red-box"]
    (out / "make.json").write_text(json.dumps(record))
    assert make(source, out, *QUESTION) == 0
    assert "nothing was written" in capsys.readouterr().out
    assert "--no-red-box False, not True" in refused(source, "--no-red-box", *QUESTION)
