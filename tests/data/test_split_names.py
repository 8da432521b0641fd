"""A source's own validation and test rows never reach training."""

import pyarrow.csv
import pyarrow.parquet
import pytest

from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.split_names import HELD_OUT, TRAINING, split_named
from megatron_opdv.errors import UserError
from tests.data.samples import GOOD, write_jsonl

pytestmark = pytest.mark.fast


def write(folder, names):
    """Write a file for each of the space-separated `names`, with one row whose answer is that name."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [GOOD | {"answer": name}])


def read(path, splits):
    """Open the path for these splits, and return the answers of its rows, joined by spaces."""
    rows = open_set([path], splits=splits)
    return " ".join(rows[index].answer for index in range(len(rows)))


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "Train TRAINING trainset train2017 myTrainRows traindata vqa_train-0001"),
        ("validation", "Validation val valid valset val2017 devset ValidationData"),
        ("test", "Test testset testdata testmini evalset evaluation holdout held-out signsTest"),
        (None, "latest constraints values device trains testimony interval train_val train_test_split"),
    ],
)
def test_the_names_of_splits(split, names):
    assert {name: split_named(f"{name}.jsonl") for name in names.split()} == dict.fromkeys(
        names.split(), split
    )


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        ("trainset.jsonl testset.jsonl", "trainset.jsonl", "testset.jsonl"),
        ("Train/a.jsonl Validation/a.jsonl", "Train/a.jsonl", "Validation/a.jsonl"),
        ("train.jsonl validation.jsonl test.jsonl", "train.jsonl", "validation.jsonl"),
        ("a.jsonl b.jsonl holdout.jsonl", "a.jsonl b.jsonl", "holdout.jsonl"),
        ("train_test/train.jsonl train_test/test.jsonl", "train_test/train.jsonl", "train_test/test.jsonl"),
    ],
)
def test_a_folder_keeps_its_sides_apart(tmp_path, names, training, held_out):
    write(tmp_path, names)
    assert read(tmp_path, TRAINING) == training
    assert read(tmp_path, HELD_OUT) == held_out


def test_a_pattern_keeps_its_sides_apart_and_says_so(tmp_path, caplog):
    write(tmp_path, "train.jsonl more.jsonl val.jsonl test.jsonl")
    assert read(tmp_path / "*.jsonl", TRAINING) == "more.jsonl train.jsonl"
    assert "leaving out 2 file(s)" in caplog.text
    assert read(tmp_path / "t*.jsonl", HELD_OUT) == "test.jsonl"
    assert read(tmp_path / "test*", TRAINING) == "test.jsonl"


def test_a_training_file_in_a_held_out_folder_is_refused(tmp_path):
    write(tmp_path, "train/train-0.jsonl val/train-0.jsonl")
    with pytest.raises(UserError, match=r"val/train-0\.jsonl is named as both"):
        open_set([tmp_path])


def test_rows_beside_the_training_file_are_never_dropped_silently(tmp_path, caplog):
    write(tmp_path, "train.jsonl run/metrics.jsonl run/config.json run/rollouts/step_1.jsonl")
    (tmp_path / "classes.json").write_text('{"0": "van"}')
    (tmp_path / "train_images.tar").touch()
    assert read(tmp_path, TRAINING) == "train.jsonl"
    assert "classes.json" in caplog.text
    stored = open_set([tmp_path]).fingerprint

    write(tmp_path, "march.jsonl")
    with pytest.raises(UserError, match=r"march\.jsonl holds rows"):
        open_set([tmp_path])
    assert open_set([tmp_path / "train.jsonl"]).fingerprint == stored  # so a stored run can go on


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_split_column_decides_each_rows_side(tmp_path, suffix):
    splits = ["Validation", "train", "test", "", "val"]
    records = [{"problem": "Which?", "answer": f"row {n}", "Split": split} for n, split in enumerate(splits)]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        write_jsonl(path, records)
    else:
        write_table = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
        write_table(pyarrow.Table.from_pylist(records), path)

    rows = open_set([path])
    assert len(rows) == 5
    assert rows.held_out_by_source() == {"validation": [0, 4], "test": [2]}
    held_out = open_set([path], splits=HELD_OUT)
    assert read(path, HELD_OUT) == "row 0 row 4"
    assert (held_out[1].index, held_out[1].where) == (1, rows[4].where)
    assert held_out.fingerprint != rows.fingerprint


def test_files_that_a_shell_lists_keep_their_sides(tmp_path):
    names = "dev/more.jsonl dev/test/a.jsonl dev/train.jsonl"
    write(tmp_path, names)
    files = [tmp_path / name for name in names.split()]
    assert open_set(files).held_out_by_source() == {"test": [1]}
    assert [row.answer for row in open_set(files, splits=HELD_OUT)] == ["dev/test/a.jsonl"]


def test_rows_that_were_given_on_purpose_are_not_held_out(tmp_path):
    write(tmp_path, "train.jsonl blood_test.jsonl xray.jsonl")
    only_test = write_jsonl(tmp_path / "a.jsonl", [GOOD | {"split": "test"}])
    for paths in (
        [only_test],
        [tmp_path / "blood_test.jsonl", tmp_path / "xray.jsonl"],
        ["1", tmp_path / "train.jsonl", "1", only_test],
    ):
        assert open_set(paths).held_out_by_source() == {}


def test_a_held_out_file_cut_from_a_training_split_stays_held_out(tmp_path):
    files = [
        write_jsonl(tmp_path / name, [GOOD | {"split": "train"}]) for name in ("train.jsonl", "val.jsonl")
    ]
    assert open_set(files).held_out_by_source() == {"validation": [1]}
    assert len(open_set(files[1:], splits=HELD_OUT)) == 1
