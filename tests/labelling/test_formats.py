import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from megatron_opdv import cli
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, positive_view
from tests.labelling.sources import (
    BOXES,
    EXPECTED,
    SIZE,
    coco,
    left_out,
    made,
    make,
    photo,
    read,
    voc,
    voc_text,
    yolo,
)

each_format = pytest.mark.parametrize("write", [coco, voc, yolo])


@each_format
def test_student_and_teacher_both_see_a_red_line_around_the_box(write, source, out):
    assert made(write(source), out, "--held-out", 0) == EXPECTED
    assert cli.main(["data", "check", str(out / "train.jsonl")]) == 0
    assert Image.open(out / "sheet.png").width > 1000
    for row in list(open_rows(out / "train.jsonl"))[:2]:
        original = Image.open(next(source.rglob("a.png")))
        x1, y1, x2, y2 = dict(BOXES["a.png"])[row.answer]
        expected = np.array(original)
        expected[y1 - 6 : y2 + 6, x1 - 6 : x2 + 6] = 255, 0, 0
        expected[y1 - 3 : y2 + 3, x1 - 3 : x2 + 3] = original.crop((x1 - 3, y1 - 3, x2 + 3, y2 + 3))
        assert (np.array(Image.open(row.images[0])) == expected).all()
        crop = Image.fromarray(expected).crop((x1 - 9, y1 - 9, x2 + 9, y2 + 9))
        zoomed = crop.resize((2 * crop.width, 2 * crop.height), Image.Resampling.LANCZOS)
        assert positive_view("zoom", Sample(row)).images[0].tobytes() == zoomed.tobytes()


def spans(limit):
    return st.lists(st.integers(0, limit), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.tuples(spans(SIZE[0]), spans(SIZE[1])), min_size=1, max_size=3, unique_by=str))
def test_any_box_comes_through_every_format(tmp_path_factory, drawn):
    boxes = [(f"kind{n}", (x1, y1, x2 + (x2 == y2 == 1), y2)) for n, ((x1, x2), (y1, y2)) in enumerate(drawn)]
    for write in (coco, voc, yolo):
        folder = tmp_path_factory.mktemp("any")
        rows = made(write(folder, {"a.png": boxes}), folder / "out")
        assert rows == [("a.png", label, list(box)) for label, box in boxes]


def test_a_box_of_one_pixel_in_the_corner_is_a_good_row(source, out):
    assert made(voc(source, {"a.png": [("dot", (0, 0, 1, 1))]}), out) == [("a.png", "dot", [0, 0, 4, 4])]


def test_what_coco_cannot_give_is_counted(source, out, capsys):
    def change(content):
        first = content["annotations"][0]
        others = (
            {"iscrowd": 1},
            {"category_id": 2},
            {"image_id": 1},
            {"bbox": [500, 5, 9, 9]},
            {"bbox": []},
            {},
        )
        content["annotations"] += [first | other for other in others]
        content["images"].append({"id": 5, "file_name": "gone.png"})

    assert made(coco(source, BOXES | {"empty.png": []}, change), out) == EXPECTED
    assert left_out(out) == {
        "boxes around a crowd": 1,
        "boxes whose class has no name": 1,
        "boxes of an image that the file does not list": 1,
        "boxes that are empty or outside their image": 2,
        "boxes that repeat another": 1,
        "images that were not found (--images names their folder)": 1,
        "images with no box": 1,
    }
    assert len(read(out, "left_out")) == 8
    assert f"left out: 1 images with no box (first: {source / 'empty.png'})" in capsys.readouterr().out


@pytest.mark.parametrize("write", [voc, yolo])
def test_an_image_with_no_annotation_file_is_counted(write, source, out):
    path = write(source)
    photo(next(source.rglob("a.png")).with_name("c.png"))
    assert made(path, out) == EXPECTED
    assert left_out(out) == {"images with no box": 1}


@pytest.mark.parametrize("write", [coco, voc])
def test_a_resized_image_is_named_and_left_out(write, source, out, capsys):
    path = write(source)
    photo(source / "b.png", (100, 60))
    assert made(path, out) == EXPECTED[:2]
    assert "b.png is 100 x 60, and its annotation says 200 x 120" in capsys.readouterr().out


def test_exif_never_shifts_a_box_silently(source, out, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, stated in {"stored": SIZE, "upright": SIZE[::-1]}.items():
        photo(source / f"{name}.png", exif=exif)
        (source / f"{name}.xml").write_text(voc_text(f"{name}.png", [("cat", (10, 150, 50, 190))], stated))
    assert made(source, out) == [("upright.png", "cat", [10, 150, 50, 190])]
    said = capsys.readouterr().out
    assert "1 images that EXIF turns" in said and "stored.png is 120 x 200" in said
    upright = np.rot90(Image.open(source / "upright.png"), -1)
    marked = np.array(Image.open(out / read(out)[0]["images"][0]))
    assert (marked[150:190, 10:50] == upright[150:190, 10:50]).all()


@pytest.mark.parametrize(
    "name", [r"C:\cards\test\a.png", "/home/x/a.png", r"img\a.png", "a.PNG", "../../up/1/a.png"]
)
def test_a_stale_path_finds_the_image_beside_the_annotation(name, source, out):
    path = coco(source, change=lambda content: content["images"][0].update(file_name=name))
    assert made(path, out / "coco") == EXPECTED
    (source / "other.xml").write_text(voc_text(name, BOXES["a.png"]))
    assert made(source, out / "voc") == EXPECTED[:2]


def test_a_missing_image_is_not_taken_from_another_folder(source, out):
    (source / "day2").mkdir()
    path = coco(source, change=lambda content: content["images"][1].update(file_name="day2/b.png"))
    assert made(path, out) == EXPECTED[:2]


def test_a_renamed_voc_pair_keeps_its_own_image(source, out):
    (voc(source) / "b.xml").write_text(voc_text("a.png", BOXES["b.png"]))
    assert made(source, out) == EXPECTED


@pytest.mark.parametrize("write", [coco, voc])
def test_images_in_another_folder(write, source, out, tmp_path, refused):
    path = write(source)
    (tmp_path / "photos").mkdir()
    for name in BOXES:
        shutil.move(source / name, tmp_path / "photos")
    assert "--images" in refused(path)
    assert made(path, out, "--images", tmp_path / "photos") == EXPECTED


def test_the_folders_of_the_voc_challenge(source, out):
    voc(source / "VOC2012/Annotations")
    (source / "VOC2012/JPEGImages").mkdir()
    for name in BOXES:
        shutil.move(source / "VOC2012/Annotations" / name, source / "VOC2012/JPEGImages")
    assert made(source, out) == EXPECTED


@pytest.mark.parametrize(
    ("images", "paths"),
    [
        ("train/images", "train: ../train/images\nval: ../valid/images"),  # Roboflow's
        ("images/train", "path: ../datasets/pets\ntrain: images/train\nval:\ntest: null"),
        ("pets/images/a", "path: pets\ntrain: [images/a]"),
        ("images/train", r"train: D:\pets\images\train"),
        ("images/train", "train: list.txt"),
        ("beside", "train: beside"),
    ],
)
def test_the_layouts_of_yolo(images, paths, source, out):
    (source / "list.txt").write_text("./images/train/a.png\r\n/old/images/train/b.png\r\n\r\n")
    assert made(yolo(source, BOXES, images, paths), out) == EXPECTED


def test_yolo_labels_with_no_image_are_counted(source, out):
    path = yolo(source)
    (source / "images/train/b.png").unlink()
    (source / "labels/train/classes.txt").write_text("cat\ndog\n")
    assert made(path, out) == EXPECTED[:2]
    assert left_out(out) == {"label files with no listed image": 1}


def test_yolo_with_its_images_elsewhere(source, out, tmp_path):
    path = yolo(source)
    shutil.move(source / "images", tmp_path / "photos")
    assert made(path, out, "--images", tmp_path / "photos") == EXPECTED


def test_yolo_outlines_confidences_and_names_that_look_like_values(source, out):
    path = yolo(source, {"a.png": []})
    path.write_text("train: images/train\nnames:\n  0: no\n  3: 007\n")
    (source / "labels/train/a.txt").write_text(
        "\ufeff3 0.1 0.5 0.3 0.25 0.2 0.75\r\n0.0\t0.5 0.5 0.1 0.1 0.93\n"
    )
    assert made(path, out) == [("a.png", "007", [20, 30, 60, 90]), ("a.png", "no", [90, 54, 110, 66])]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_coco_as_windows_saves_it(encoding, source, out):
    path = coco(
        source, {"a.png": [("猫", (1, 2, 30, 40))]}, lambda content: content.update(info="猫" * 99_999)
    )
    path.write_text(
        json.dumps(json.loads(path.read_text()), ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    assert made(path, out) == [("a.png", "猫", [1, 2, 30, 40])]


@pytest.mark.parametrize(
    ("write", "file", "text", "message"),
    [
        (voc, "a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "XML entities"),
        (
            voc,
            "a.xml",
            '<!DOCTYPE a [<!ENTITY x SYSTEM "b.xml">]><annotation>&x;</annotation>',
            "XML entities",
        ),
        (voc, "a.xml", "<annotation><object>", "not whole XML"),
        (voc, "a.xml", "<annotations/>", "no Pascal VOC file"),
        (voc, "a.xml", voc_text("a.png", [("cat", (1, 2, "nan", 4))]), "object 1: <xmax> is 'nan'"),
        (voc, "a.xml", voc_text("a.png", [("x" * 1001, (1, 2, 3, 4))]), "1,000 characters"),
        (coco, "coco.json", '{"images": [', "not whole JSON"),
        (coco, "coco.json", '{"annotations": [{"area": NaN}]}', '"area": NaN'),
        (coco, "coco.json", '{"images":' + "[" * 200_000, "nested over 100"),
        (coco, "coco.json", '[{"image_id": 1}]', "lists no `images`"),
        (coco, "coco.json", '{"images": [{"id": 1}]}', "item 1 of `images` has no `file_name`"),
        (coco, "coco.json", '{"annotations": [{"bbox": [1, 2]}]}', "four numbers"),
        (
            coco,
            "coco.json",
            '{"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}',
            "repeats the id",
        ),
        (yolo, "data.yaml", "train: images/train", "no `names`"),
        (yolo, "data.yaml", "names: [a]", "names no images"),
        (yolo, "data.yaml", "a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]", "one text"),
        (yolo, "data.yaml", "names: [", "not YAML"),
        (yolo, "labels/train/a.txt", "\n0 30 40 40 40", "a.txt, line 2: write a class number"),
        (yolo, "labels/train/a.txt", "0 0,5 0,5 0,1 0,1", "'0,5'"),
        (yolo, "labels/train/a.txt", "0 .5 .5 .1 .1\n" * 10_001, "more than 10,000 boxes"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_bad_file_is_refused_before_anything_is_written(write, file, text, message, source, out, refused):
    path = write(source)
    (source / file).write_text(text)
    assert message in refused(path)
    assert not out.exists()


@pytest.mark.parametrize(
    ("write", "file"),
    [(coco, "coco.json"), (voc, "a.xml"), (yolo, "data.yaml"), (yolo, "labels/train/a.txt")],
)
def test_an_oversized_file_is_refused_unread(write, file, source, refused):
    path = write(source)
    os.truncate(source / file, 5 * 2**30)  # sparse: it takes no disk
    assert f"{file} is over" in refused(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_no_image_is_taken_from_outside_the_source(way, source, out, tmp_path, refused):
    outside = photo(tmp_path / "private/c.png")
    name = {"relative": "../private/c.png", "absolute": str(outside), "link": "c.png"}[way]
    if way == "link":
        (source / name).symlink_to(outside)
        assert "link out of" in refused(source)
    assert "out of" in refused(
        coco(source, change=lambda content: content["images"][0].update(file_name=name))
    )
    (source / "list.txt").write_text(name)
    assert "out of" in refused(yolo(source, paths="train: list.txt"))
    (source / "other.xml").write_text(voc_text(name, BOXES["a.png"]))
    assert "out of" in refused(source)
    assert not out.exists()
    assert make(source, out, "--images", outside.parent) == 0
