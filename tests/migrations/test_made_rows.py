"""`opdv data make` finishes, or leaves alone, the folders that earlier releases wrote."""

import json

import pytest

from megatron_opdv import cli
from megatron_opdv.migrations.made_rows import upgrade_record
from tests.processes import lines

pytestmark = pytest.mark.fast


def make(stored, output, *flags):
    """Run the command on the stored source, and return its exit status."""
    return cli.main(["data", "make", str(stored / "source/coco.json"), f"--output={stored / output}", *flags])


def test_finished_rows_stay_and_the_user_is_told_to_make_them_again(made_rows, capsys):
    before = (made_rows / "finished/train.jsonl").read_bytes()
    assert make(made_rows, "finished") == 0
    said = capsys.readouterr().out
    assert "nothing was written" in said
    assert "an earlier release made these rows" in said
    assert (made_rows / "finished/train.jsonl").read_bytes() == before


def test_another_command_is_still_refused(made_rows, capsys):
    assert make(made_rows, "finished", "--seed=1") == 2
    assert "--seed 1234, not 1" in capsys.readouterr().err


def test_an_unfinished_job_ends_with_the_rows_of_a_new_one(made_rows):
    assert make(made_rows, "unfinished") == 0
    assert make(made_rows, "new") == 0
    margins = {}
    for name in ("train.jsonl", "test.jsonl"):
        resumed = lines(made_rows / "unfinished" / name)
        for row, new_row in zip(resumed, lines(made_rows / "new" / name), strict=True):
            margins[row["source"]] = row.pop("bbox_margin")
            del new_row["bbox_margin"]
            assert row == new_row
    # The first two photos keep the earlier release's line, 3 pixels wide and with no gap to the box.
    assert len(margins) == 4
    assert margins["0.png"] == margins["1.png"] == 2 * 3


def test_a_labellers_quick_fingerprint_counts_as_its_whole_one(made_rows):
    record = json.loads((made_rows / "finished/make.json").read_text())
    record["settings"]["weights"] = "quick"
    assert upgrade_record(record, {"weights": "quick-whole"})["settings"]["weights"] == "quick-whole"
    assert upgrade_record(record, {"weights": "other-whole"})["settings"]["weights"] == "quick"


def test_rows_that_kept_their_sources_split_need_no_advice(third_release, capsys):
    assert make(third_release, "made") == 0
    said = capsys.readouterr().out
    assert "nothing was written" in said
    assert "earlier release" not in said
