"""Writes the same photos and boxes in each annotation format, and runs the command."""

import json
import zlib
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from megatron_opdv import cli

SIZE = (200, 120)
# The labels and boxes of each photo, by its file name.
BOXES = {
    "a.png": [("cat", (10, 20, 50, 60)), ("dog", (120, 70, 181, 101))],
    "b.png": [("dog", (0, 0, 7, 5))],
}
# What `made` returns for them.
EXPECTED = [
    ("a.png", "cat", [10, 20, 50, 60]),
    ("a.png", "dog", [120, 70, 181, 101]),
    ("b.png", "dog", [0, 0, 7, 5]),
]


def photo(path, size=SIZE, **options):
    """Save noise with no red in it, different for each name, and return the path."""
    width, height = size
    rng = np.random.default_rng(zlib.crc32(path.name.encode()))
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    pixels[..., 0] //= 4
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def voc_text(filename, boxes, size=SIZE):
    """Return the XML of one photo's Pascal VOC file."""
    objects = ""
    for label, (x1, y1, x2, y2) in boxes:
        corners = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        objects += f"<object><name>{escape(label)}</name><bndbox>{corners}</bndbox></object>"
    stated_size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{stated_size}{objects}</annotation>"


def voc(folder, photos=BOXES):
    """Write photos with a Pascal VOC file beside each, and return the folder."""
    for name, boxes in photos.items():
        path = photo(folder / name)
        path.with_suffix(".xml").write_text(voc_text(name, boxes))
    return folder


def labels_of(photos):
    """Return the distinct labels, sorted."""
    return sorted({label for boxes in photos.values() for label, _ in boxes})


def coco(folder, photos=BOXES, change=None):
    """Write photos and a coco.json, and return its path. Its ids start at 1, have gaps, and are unordered.

    Args:
        change: Is called with the file's content before it is written, and may edit it.
    """
    width, height = SIZE
    category_ids = {label: 1 + 7 * index for index, label in enumerate(labels_of(photos))}
    categories = [{"id": category_ids[label], "name": label} for label in reversed(category_ids)]
    images = []
    annotations = []
    for index, (name, boxes) in enumerate(photos.items()):
        photo(folder / name)
        image_id = 900 - 3 * index
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for label, (x1, y1, x2, y2) in boxes:
            annotation = {
                "segmentation": [[x1, y1, x2, y2]],
                "image_id": image_id,
                "category_id": category_ids[label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            annotations.append(annotation)

    content = {"annotations": annotations, "images": images, "categories": categories}
    if change:
        change(content)
    (folder / "coco.json").write_text(json.dumps(content))
    return folder / "coco.json"


def yolo_line(class_number, box):
    """Return the line of a YOLO label file for a box in pixels."""
    width, height = SIZE
    x1, y1, x2, y2 = box
    centre = f"{(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f}"
    size = f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}"
    return f"{class_number} {centre} {size}\n"


def yolo(folder, photos=BOXES, images="images/train", paths="train: images/train\nval: images/train"):
    """Write photos, their label files and a data.yaml, and return its path.

    Args:
        images: The photos' folder, within `folder`.
        paths: The lines of data.yaml before `names`.
    """
    names = labels_of(photos)
    label_folder = folder / images.replace("images", "labels")
    label_folder.mkdir(parents=True)
    for name, boxes in photos.items():
        path = photo(folder / images / name)
        lines = [yolo_line(names.index(label), box) for label, box in boxes]
        (label_folder / f"{path.stem}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"{paths}\nnames: [{', '.join(names)}]\n")
    return folder / "data.yaml"


def make(source, output, *flags):
    """Run `opdv data make`, and return its exit status."""
    return cli.main(["data", "make", str(source), "--output", str(output), *map(str, flags)])


def read(output, *names):
    """Return the records of an output folder's .jsonl files of these names; by default, all of its rows."""
    records = []
    for name in names or ("train", "test"):
        lines = (output / f"{name}.jsonl").read_text().splitlines()
        records += [json.loads(line) for line in lines]
    return records


def made(source, output, *flags):
    """Run the command, which must succeed, and return each row's photo, label and box, sorted."""
    assert make(source, output, *flags) == 0
    return sorted((row["source"], row["answer"], row["bbox"]) for row in read(output))


def left_out(output):
    """Return how many things were left out for each reason."""
    record = json.loads((output / "make.json").read_text())
    return {reason: tally["count"] for reason, tally in record["counts"]["left_out"].items()}


def files(folder):
    """Return the content of every file below a folder, by its relative path."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
