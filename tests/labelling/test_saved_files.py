"""Annotation files as editors, web pages and macOS leave them."""

import unicodedata

import pytest

from tests.labelling.sources import EXPECTED, coco, made, read, voc, yolo

BOX = (10, 20, 50, 60)
CLEAN = "café crème"
each_spelling = pytest.mark.parametrize(
    "spelling",
    [unicodedata.normalize("NFD", CLEAN), CLEAN.replace(" ", "\N{NO-BREAK SPACE}")],
    ids=["separate accents", "no-break space"],
)


@each_spelling
@pytest.mark.parametrize("write", [coco, voc, yolo])
def test_labels_that_look_the_same_are_one_label(write, spelling, source, out):
    path = write(source, {"a.png": [(spelling, BOX), (CLEAN, BOX)]})
    assert made(path, out) == [("a.png", CLEAN, list(BOX))]


@each_spelling
def test_an_image_is_found_under_a_name_that_looks_the_same(spelling, source, out):
    path = coco(source, {f"{CLEAN}.png": [("cat", BOX)]})
    (source / f"{CLEAN}.png").rename(source / f"{spelling}.png")
    assert made(path, out) == [(f"{spelling}.png", "cat", list(BOX))]


@each_spelling
def test_a_voc_list_holds_out_a_name_that_looks_the_same(spelling, source, out):
    voc(source / "Annotations", {name: [("cat", BOX)] for name in ("a.png", f"{spelling}.png")})
    (source / "ImageSets").mkdir()
    (source / "ImageSets/val.txt").write_text(f"{CLEAN}\n")
    made(source, out)
    assert [row["source_split"] for row in read(out, "test")] == ["validation"]


@pytest.mark.parametrize("template", ["// exported\n{}", "```json\n{}\n```", ""])
def test_a_folders_damaged_coco_file_is_not_called_another_format(template, source, refused):
    path = coco(source)
    path.write_text(template.format(path.read_text()))
    message = refused(source)
    assert "coco.json is not whole JSON" in message
    assert "--ignore-labels" in message


def test_a_damaged_split_beside_a_good_one_is_named(source, out, capsys):
    path = coco(source)
    (source / "val.json").write_text("// exported\n" + path.read_text())
    assert made(source, out) == EXPECTED
    assert f"a file is not read: {source / 'val.json'} is not whole JSON" in capsys.readouterr().out


def test_a_no_break_space_that_breaks_data_yaml_is_named(source, refused):
    path = yolo(source)
    path.write_text(path.read_text().replace("train: ", "train:\N{NO-BREAK SPACE}"))
    assert "replace its no-break spaces" in refused(path)
