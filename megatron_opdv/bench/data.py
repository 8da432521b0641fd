"""`opdv bench data`: how time and memory grow with the number of rows, beside reading them all at once."""

import argparse
import csv
import json
import multiprocessing
import random
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

_FORMATS = ("jsonl", "json", "csv", "parquet")
_IMAGES, _READS = 1000, 1000


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="opdv bench data", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[6_000, 60_000, 600_000])
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    args = parser.parse_args(argv)
    if min(args.rows) < 1:
        parser.error("--rows must be above 0")
    from PIL import Image

    print(f"open: index, then read {_READS:,} random rows. eager: a standard library reads it all.")
    print("check: what training checks before weights load. s: CPU seconds. MB: growth of peak memory.")
    titles = ("rows", "open s", "open MB", "eager s", "eager MB", "MB ratio", "check s", "check MB", "us/row")
    print(f"{'format':8}" + "".join(f"{title:>10}" for title in titles))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(_IMAGES):
            Image.new("RGB", (320, 240), (number % 256, 90, 160)).save(folder / f"{number}.jpg")
        for kind in args.formats:
            for count in args.rows:
                path = folder / f"rows.{kind}"
                apart(_write, path, count)
                (open_s, open_mb), (check_s, check_mb) = apart(_lazy, path)
                eager_s, eager_mb = apart(_eager, path)
                figures = f"{open_s:10.2f}{open_mb:10.1f}{eager_s:10.2f}{eager_mb:10.1f}"
                figures += f"{open_mb / max(eager_mb, 0.1):10.2f}{check_s:10.1f}{check_mb:10.1f}"
                print(f"{kind:8}{count:10,}{figures}{check_s / count * 1e6:10.0f}", flush=True)


def apart[T](function: Callable[..., T], *arguments: Any) -> T:
    """Run in a new process, so that earlier work does not count in its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mb() -> float:
    if sys.platform == "linux":  # there, getrusage starts from the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _records(count: int) -> Iterator[dict[str, Any]]:
    for index in range(count):
        options = "".join(f"\n{letter}. the sign numbered {index * 4 + n}" for n, letter in enumerate("ABCD"))
        yield {
            "images": [f"{index % _IMAGES}.jpg"],
            "problem": f"<image>\nWhich sign hangs beside the door of the house in picture {index}?{options}",
            "bbox": [index % 200, index % 150, index % 200 + 40, index % 150 + 30],
            "answer": "ABCD"[index % 4],
        }


def _write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(list(_records(count))), path)  # one row group: the hard case
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in _records(count))
        elif path.suffix == ".json":
            json.dump(list(_records(count)), file)
        else:
            writer = csv.DictWriter(file, ["images", "problem", "bbox", "answer"])
            writer.writeheader()
            writer.writerows(_records(count))


def _lazy(path: Path) -> tuple[tuple[float, float], tuple[float, float]]:
    import pyarrow.parquet  # noqa: F401 (imports are not what is measured)

    from megatron_opdv.data.check import check_rows
    from megatron_opdv.data.readers import open_rows

    memory, start = peak_mb(), time.process_time()
    rows = open_rows(path)
    for index in random.Random(0).choices(range(len(rows)), k=_READS):
        rows[index]
    opened = time.process_time() - start, peak_mb() - memory
    start = time.process_time()
    if faults := check_rows(rows, needs_zoom=True, needs_answer=True):
        raise AssertionError(faults[0].message)
    return opened, (time.process_time() - start, peak_mb() - memory)


def _eager(path: Path) -> tuple[float, float]:
    import pyarrow.parquet as pq

    memory, start = peak_mb(), time.process_time()
    with path.open(newline="") as file:
        readers: dict[str, Callable[[], object]] = {
            ".jsonl": lambda: [json.loads(line) for line in file],
            ".json": lambda: json.load(file),
            ".csv": lambda: list(csv.DictReader(file)),
            ".parquet": lambda: pq.ParquetFile(path).read(use_threads=False),
        }
        readers[path.suffix]()
    return time.process_time() - start, peak_mb() - memory
