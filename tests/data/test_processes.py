"""The data commands that need a process of their own."""

import subprocess
import sys

import pytest

from megatron_opdv.bench import data as bench
from megatron_opdv.data.readers import open_rows
from tests.data.samples import noise


def test_checking_imports_no_torch_and_survives_an_ascii_terminal(data):
    code = "import sys; from megatron_opdv.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "data", "check", data({"备注": 1})]
    result = subprocess.run(command, capture_output=True, text=True, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "\\u5907\\u6ce8" in result.stdout


def test_the_benchmark_measures_what_each_reader_holds(capsys, tmp_path):
    bench._write(tmp_path / "rows.csv", 6000)
    file_mb = (tmp_path / "rows.csv").stat().st_size / 2**20
    bench.main(["--rows", "6000", "--formats", "csv"])
    name, rows, *figures = capsys.readouterr().out.splitlines()[-1].split()
    _, open_mb, _, eager_mb, ratio, check_s, _, row_us = map(float, figures)
    assert (name, rows) == ("csv", "6,000")
    assert eager_mb > file_mb and eager_mb > open_mb  # the baseline holds at least the file's text
    assert ratio == pytest.approx(open_mb / eager_mb, abs=0.1 / file_mb)  # megabytes are rounded to 0.1
    assert row_us * 6000 / 1e6 == pytest.approx(check_s, abs=0.06)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_the_benchmark_checks_every_row(kind, tmp_path):
    path = tmp_path / f"rows.{kind}"
    bench._write(path, 5)
    for number in range(4):
        noise(320, 240).save(tmp_path / f"{number}.jpg")
    assert len(open_rows(path)) == 5
    with pytest.raises(AssertionError, match=r"4\.jpg' does not exist"):
        bench._lazy(path)
