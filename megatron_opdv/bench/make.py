"""`opdv bench make`: how `opdv data make` grows with the number of images, beside merely copying them."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from megatron_opdv.bench.data import apart, peak_mb
from megatron_opdv.config.flags import positive_int

_SOURCES = {"coco": "coco.json", "voc": ".", "yolo": "data.yaml", "bare": "images"}
_WIDTH, _HEIGHT = 128, 96


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench make", description=__doc__)
    parser.add_argument("--images", type=positive_int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--formats", nargs="+", choices=_SOURCES, default=list(_SOURCES))
    args = parser.parse_args(argv)
    print(
        f"Images of {_WIDTH} x {_HEIGHT} with one box each. s: CPU seconds. MB: peak memory of the process."
    )
    print("copy: Pillow decodes and saves each image. ratio: make over copy.")
    titles = ("images", "rows", "make s", "ms/image", "copy s", "ratio", "MB")
    print(f"{'format':8}" + "".join(f"{title:>10}" for title in titles))
    os.environ["TQDM_DISABLE"] = "1"  # in the processes that are measured
    for count in args.images:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            apart(_write, folder, count)
            copy = apart(_copy, folder)
            for kind in args.formats:
                rows, seconds, peak = apart(_make, folder / _SOURCES[kind])
                figures = f"{seconds:10.1f}{seconds / count * 1e3:10.2f}{copy:10.1f}{seconds / copy:10.1f}"
                print(f"{kind:8}{count:10,}{rows:10,}{figures}{peak:10.1f}", flush=True)


def _write(folder: Path, count: int) -> None:
    """The same photos and boxes in every format."""
    for name in ("images", "labels", "Annotations"):
        (folder / name).mkdir()
    images, boxes = [], []
    for index in range(count):
        x, y, width, height = 10 + index % 70, 10 + index % 53, 34, 14
        image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        ImageDraw.Draw(image).text((x, y), f"{index:05d}", "black")
        image.save(folder / "images" / f"{index}.jpg")
        images.append({"id": index, "file_name": f"{index}.jpg", "width": _WIDTH, "height": _HEIGHT})
        boxes.append({"image_id": index, "category_id": 1, "bbox": [x, y, width, height]})
        shares = (x + width / 2) / _WIDTH, (y + height / 2) / _HEIGHT, width / _WIDTH, height / _HEIGHT
        (folder / "labels" / f"{index}.txt").write_text(f"0 {' '.join(map(str, shares))}\n")
        corners = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
        (folder / "Annotations" / f"{index}.xml").write_text(
            f"<annotation><object><name>number</name><bndbox>{corners}</bndbox></object></annotation>"
        )
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "number"}]}
    (folder / "coco.json").write_text(json.dumps(coco))
    (folder / "data.yaml").write_text("train: images\nnames: [number]\n")


def _copy(folder: Path) -> float:
    start = time.process_time()
    with tempfile.TemporaryDirectory() as output:
        for path in (folder / "images").iterdir():
            Image.open(path).save(Path(output, path.name), quality=92, subsampling=0)
        return time.process_time() - start


def _make(source: Path) -> tuple[int, float, float]:
    from megatron_opdv.labelling.formats import Source
    from megatron_opdv.labelling.job import Job

    start = time.process_time()
    with tempfile.TemporaryDirectory() as output:
        counts = Job(Source(source), Path(output)).run({})
        return sum(counts["rows"].values()), time.process_time() - start, peak_mb()
