import fcntl
import json
import shutil
from types import SimpleNamespace

import pytest

from megatron_opdv.data.readers import open_rows
from megatron_opdv.labelling import drafts, job
from tests.labelling.sources import EXPECTED, files, left_out, made, make, photo, read, voc

MANY = {f"{n:02d}.png": [("cat", (10, 20, 50, 60)), ("dog", (70, 20, 90, 60))] for n in range(20)}


def sources(out, name):
    """Return the names of the photos in train.jsonl or test.jsonl."""
    return {row["source"] for row in read(out, name)}


@pytest.mark.parametrize(("share", "counts"), [(0.25, range(2, 9)), (0.001, [1]), (0.999, [19]), (0, [0])])
def test_the_split_is_by_photo(share, counts, source, out):
    assert len(made(voc(source, MANY), out, "--held-out", share)) == 40
    assert (
        len(sources(out, "test")) in counts and len(sources(out, "train")) + len(sources(out, "test")) == 20
    )


def test_new_photos_move_no_photo_to_another_side(source, out, tmp_path):
    made(voc(source, dict(list(MANY.items())[5:])), out, "--held-out", 0.3)
    made(voc(source, MANY), tmp_path / "grown", "--held-out", 0.3)
    assert all(sources(out, name) <= sources(tmp_path / "grown", name) for name in ("train", "test"))


def test_copies_of_a_photo_stay_together(source, out):
    voc(source, {f"{n}_jpg.rf.{copy}.png": MANY["00.png"] for n in range(4) for copy in "ab"})
    voc(source, {f"{n}_{copy}.png": MANY["00.png"] for n in range(4, 8) for copy in "ab"})
    for n in range(4, 8):
        shutil.copy(source / f"{n}_a.png", source / f"{n}_b.png")
    made(source, out, "--held-out", 0.5)
    train, test = ({name[0] for name in sources(out, part)} for part in ("train", "test"))
    assert train and test and len(train) + len(test) == len(train | test) == 8


def test_a_fixed_question_that_names_the_label_loses_those_rows(source, out):
    assert made(voc(source), out, "--question", "Which dog is in the red box?") == EXPECTED[:1]
    assert read(out)[0]["problem"] == "<image>\nWhich dog is in the red box?"
    assert left_out(out) == {"questions that give their answer away": 2}
    assert len(files(out / "images")) == 1


def test_each_label_is_its_rows_category(source, out):
    made(voc(source, {"a.png": [("cat", (1, 2, 30, 40)), ("007", (50, 2, 80, 40))]}), out)
    assert [row.category for row in open_rows(out / "train.jsonl")] == ["cat", "007"]


def test_a_box_with_two_labels_is_dropped(source, out):
    boxes = [("cat", (1, 2, 30, 40)), ("dog", (1, 2, 30, 40)), ("box", (50, 2, 80, 40))]
    assert made(voc(source, {"a.png": boxes}), out) == [("a.png", "box", [50, 2, 80, 40])]
    assert list(left_out(out).values()) == [2]


@pytest.fixture
def broken_off(source, out, monkeypatch):
    """A job that was stopped at photo 13, in the middle of a journal line. Gives the photos read since."""
    read_since = []
    load = drafts.load_image

    def stop(path):
        if path.name == "13.png":
            raise KeyboardInterrupt
        return load(path)

    def record(path):
        read_since.append(path.name)
        return load(path)

    monkeypatch.setattr(job, "_THREADS", 1)
    monkeypatch.setattr(drafts, "load_image", stop)
    assert make(voc(source, MANY), out) == 130
    with (out / ".journal.jsonl").open("a") as journal:
        journal.write('{"identity": "')
    monkeypatch.setattr(drafts, "load_image", record)
    return read_since


def test_a_resumed_job_gives_the_files_of_an_unbroken_one(broken_off, source, out, tmp_path):
    assert not (out / "train.jsonl").exists()
    assert make(source, out) == 0
    assert broken_off == list(MANY)[12:]
    assert make(source, tmp_path / "whole") == 0
    assert files(out) == files(tmp_path / "whole")


def test_a_job_that_began_without_categories_ends_with_them(broken_off, source, out, tmp_path):
    journal = out / ".journal.jsonl"
    entries = [json.loads(line) for line in journal.read_text().splitlines()[:-1]]
    for entry in entries:
        for row in entry["rows"]:
            del row["category"]
    journal.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert make(source, out) == 0
    assert broken_off == list(MANY)[12:]
    assert make(source, tmp_path / "whole") == 0
    assert files(out) == files(tmp_path / "whole")


def test_a_resume_under_other_settings_is_refused(broken_off, source, out, refused):
    before = files(out)
    assert "--question None, not 'Why?'" in refused(source, "--question", "Why?")
    assert "--seed 1234, not 5" in refused(source, "--seed", 5)
    (source / "03.xml").write_text((source / "03.xml").read_text().replace("cat", "rat"))
    assert "other images or boxes" in refused(source)
    assert files(out) == before


def test_two_jobs_cannot_share_a_folder(broken_off, source, out, refused):
    with (out / ".journal.jsonl").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        before = files(out)
        assert f"another `opdv data make` is writing {out}. Wait for it to end." in refused(source)
        assert files(out) == before
    assert make(source, out) == 0


def test_finished_rows_are_never_written_over(source, out, refused, capsys):
    made(voc(source), out)
    (out / "train.jsonl").write_text("corrected by hand\n")
    assert make(source, out) == 0
    assert "nothing was written" in capsys.readouterr().out
    assert "--held-out 0.1, not 0.5" in refused(source, "--held-out", 0.5)
    (out / "test.jsonl").unlink()
    assert "has lost its test.jsonl" in refused(source)
    (out / "make.json").write_text('{"format_version": 2}')
    assert "Upgrade" in refused(source)
    (out / "make.json").unlink()
    assert "already holds train.jsonl" in refused(source)
    assert (out / "train.jsonl").read_text() == "corrected by hand\n"


def test_an_output_inside_the_source_is_not_read_as_photos(source, refused):
    assert made(voc(source), source / "rows") == made(source, source / "again") == EXPECTED
    assert left_out(source / "again") == {}
    assert make(source, source) == 2


def test_no_rows_is_a_failure_that_leaves_the_folder_usable(source, out, refused):
    voc(source)
    for name in ("a.png", "b.png"):
        (source / name).write_bytes(b"")
    assert "2 files that cannot be read" in refused(source)
    assert files(out) == {}
    photo(source / "a.png")
    assert made(source, out) == EXPECTED[:2]


def test_a_disk_that_is_too_small_is_found_first(source, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "each box gets its own copy" in refused(voc(source))


@pytest.mark.parametrize(
    "flags",
    [
        ("--held-out", 10),
        ("--held-out", "nan"),
        ("--question", " "),
        ("--question", "<image> and <image>?"),
        ("--regions", 2),
        ("--rollout-url", "http://127.0.0.1:1"),
        ("--images", "no such folder"),
    ],
)
def test_a_wrong_flag_is_named(flags, source, out, refused):
    assert flags[0] in refused(voc(source), *flags)
    assert not out.exists()
