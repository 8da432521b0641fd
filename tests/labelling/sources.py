"""Writes the same photos and boxes in each annotation format, and runs the command."""

import json
import zlib
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from megatron_opdv import cli

SIZE = 200, 120
BOXES = {"a.png": [("cat", (10, 20, 50, 60)), ("dog", (120, 70, 181, 101))], "b.png": [("dog", (0, 0, 7, 5))]}
EXPECTED = sorted((name, label, list(box)) for name, boxes in BOXES.items() for label, box in boxes)


def photo(path, size=SIZE, **options):
    """Noise with no red in it, different for each name."""
    pixels = np.random.default_rng(zlib.crc32(path.name.encode())).integers(
        0, 256, (*size[::-1], 3), np.uint8
    )
    pixels[..., 0] //= 4
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def voc_text(filename, boxes, size=SIZE):
    objects = "".join(
        f"<object><name>{escape(label)}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for label, (x1, y1, x2, y2) in boxes
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{stated}{objects}</annotation>"


def voc(folder, photos=BOXES):
    for name, boxes in photos.items():
        photo(folder / name).with_suffix(".xml").write_text(voc_text(name, boxes))
    return folder


def labels_of(photos):
    return sorted({label for boxes in photos.values() for label, _ in boxes})


def coco(folder, photos=BOXES, change=lambda content: None):
    """Its ids start at 1, have gaps, and are listed out of order."""
    ids = {label: 1 + 7 * place for place, label in enumerate(labels_of(photos))}
    content = {
        "annotations": [],
        "images": [],
        "categories": [{"id": ids[k], "name": k} for k in reversed(ids)],
    }
    for place, (name, boxes) in enumerate(photos.items()):
        photo(folder / name)
        content["images"].append(
            {"id": 900 - 3 * place, "file_name": name, "width": SIZE[0], "height": SIZE[1]}
        )
        content["annotations"] += [
            {"segmentation": [[x1, y1, x2, y2]], "image_id": 900 - 3 * place, "category_id": ids[label]}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for label, (x1, y1, x2, y2) in boxes
        ]
    change(content)
    (folder / "coco.json").write_text(json.dumps(content))
    return folder / "coco.json"


def yolo(folder, photos=BOXES, images="images/train", paths="train: images/train\nval: images/train"):
    names, labels = labels_of(photos), folder / images.replace("images", "labels")
    labels.mkdir(parents=True)
    for name, boxes in photos.items():
        lines = [
            f"{names.index(label)} {(x1 + x2) / 400:.6f} {(y1 + y2) / 240:.6f} "
            f"{(x2 - x1) / 200:.6f} {(y2 - y1) / 120:.6f}\n"
            for label, (x1, y1, x2, y2) in boxes
        ]
        (labels / f"{photo(folder / images / name).stem}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"{paths}\nnames: [{', '.join(names)}]\n")
    return folder / "data.yaml"


def make(source, output, *flags):
    return cli.main(["data", "make", str(source), "--output", str(output), *map(str, flags)])


def read(output, *names):
    names = names or ("train", "test")
    return [
        json.loads(line) for name in names for line in (output / f"{name}.jsonl").read_text().splitlines()
    ]


def made(source, output, *flags):
    """Each row's photo, label and box."""
    assert make(source, output, *flags) == 0
    return sorted((row["source"], row["answer"], row["bbox"]) for row in read(output))


def left_out(output):
    counts = json.loads((output / "make.json").read_text())["counts"]["left_out"]
    return {reason: each["count"] for reason, each in counts.items()}


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
