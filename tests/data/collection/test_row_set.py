"""Shards, weights and --split."""

import os
import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_opdv.data.collection.image_identity import group_by_keys, make_key
from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.collection.shards import find_files
from megatron_opdv.data.collection.split import row_keys, split_rows
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.sources.parquet import ParquetRecords
from megatron_opdv.data.split_names import HELD_OUT, TRAINING
from megatron_opdv.errors import UserError
from tests.data.samples import GOOD, check, encoded, noise, seeded, write_jsonl

pytestmark = pytest.mark.fast


def write_shard(path, answers):
    """Write a parquet file with one row for each answer, and the image inside the rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = {"bytes": encoded(noise(120, 80)), "path": None}
    records = [GOOD | {"images": [image], "answer": answer} for answer in answers]
    pq.write_table(pa.Table.from_pylist(records), path)


def test_a_hugging_face_folder_gives_one_split_in_order(tmp_path):
    for number in reversed(range(20)):
        write_shard(tmp_path / f"data/train-{number:05d}-of-00020.parquet", [f"{number}a", f"{number}b"])
    write_shard(tmp_path / "data/test-00000-of-00001.parquet", ["held"])
    for name in ("README.md", "dataset_infos.json", "data/._train.parquet"):
        (tmp_path / name).write_text("{}")
    for path in tmp_path, tmp_path / "data/train-*", tmp_path / "**/train*.parquet":
        rows = open_set([path])
        assert [(row.index, row.answer) for row in map(rows.__getitem__, range(len(rows)))] == [
            (index, f"{index // 2}{'ab'[index % 2]}") for index in range(40)
        ]
        assert rows.fingerprint == open_set([tmp_path]).fingerprint
    assert rows[3].where.endswith("train-00001-of-00020.parquet, row 2") and len(ParquetRecords._cache) <= 16
    assert open_set([tmp_path], splits=HELD_OUT)[0].answer == "held" and check(tmp_path) == 0
    (tmp_path / "data/train-00007-of-00020.parquet").unlink()
    with pytest.raises(UserError, match="only 19 of 20 shards"):
        open_set([tmp_path])


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        ("train.jsonl test.jsonl left_out.jsonl make.json", "train.jsonl", "test.jsonl"),
        ("train/0.csv val/0.csv test/0.csv", "train/0.csv", "val/0.csv"),
        ("latest.csv constraints.csv", "constraints.csv latest.csv", "constraints.csv latest.csv"),
        ("a_test.csv", "has no `train` files", "a_test.csv"),
        ("train.csv train.jsonl", "may hold the same rows", "has no `validation` files"),
        ("a.jpg", "opdv data make", "holds no data file"),
    ],
)
def test_a_folder_never_mixes_its_splits(tmp_path, names, training, held_out):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for splits, wanted in (TRAINING, training), (HELD_OUT, held_out):
        if "." in wanted:
            assert find_files(tmp_path, splits) == [tmp_path / name for name in wanted.split()]
        else:
            with pytest.raises(UserError, match=wanted):
                find_files(tmp_path, splits)


def test_weights_and_what_a_resume_compares(data, tmp_path):
    a, b = data({}, {}), write_jsonl(tmp_path / "b[1].jsonl", [GOOD])
    assert open_set([a]).fingerprint == open_rows(a).fingerprint()
    assert [part[1:] for part in open_set(["3", a, "1", b]).parts] == [(range(2), 0.75), (range(2, 3), 0.25)]
    lines = [a, b], [b, a], ["3", a, "1", b], ["1", a, "1", b]
    assert len({open_set(line).fingerprint for line in lines}) == 4
    assert open_set(["0.3", a, "0.1", b]).fingerprint == open_set(["3", a, "1", b]).fingerprint
    mistakes = {
        "a weight or none": ["1", a, b],
        "above 0": ["nan", a],
        "twice": [a, a],
        "matches": ["none/*.csv"],
    }
    for cause, line in mistakes.items():
        with pytest.raises(UserError, match=cause):
            open_set(line)


def test_more_shards_than_a_process_may_open_by_default(tmp_path):
    for number in range(300):
        write_jsonl(tmp_path / f"{number}.jsonl", [GOOD])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))  # noqa: PTH208
    try:
        assert len(open_set([tmp_path])) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@seeded(150)
@given(
    st.lists(st.lists(st.integers(0, 60), max_size=2), min_size=1, max_size=40),
    st.integers(1, 99),
    st.booleans(),
)
def test_no_image_is_on_two_sides(images, share, unused):
    keys = [[make_key("image", bytes([image])) for image in row] for row in images]
    try:
        sides = split_rows(keys, f"{100 - share},{share},{unused:d}")
    except UserError:
        assert len({group for group, own in zip(group_by_keys(keys), keys, strict=True) if own}) < 2
        return
    training, held_out = ({each for row in side for each in images[row]} for side in sides)
    assert not training & held_out and all(map(len, sides)) and not {*sides[0]} & {*sides[1]}
    assert unused or sum(map(len, sides)) == len(images)


def test_new_rows_and_another_order_move_no_row():
    keys = [[make_key("image", b"%d" % (row // 5))] for row in range(10_000)]
    held_out = {keys[row][0] for row in split_rows(keys, "95,5").held_out}
    assert 0.04 < len(held_out) / 2000 < 0.06
    fewer = keys[:3000][::-1]
    assert {fewer[row][0] for row in split_rows(fewer, "95,5").held_out} == held_out & {
        own[0] for own in fewer
    }


def test_the_split_knows_an_image_by_any_name(data, tmp_path):
    (tmp_path / "link.png").symlink_to("a.png")
    names = [{"images": name} for name in ("a.png", "./a.png", "link.png", "gone.png")]
    made = [
        {"images": f"{place}.png", "source": source}
        for place, source in enumerate(["p.JPG"] * 2 + ["coco"] * 2)
    ]
    rows = open_set([data(*(each | {"bbox": [0.1, 0.1, 0.5, 0.5]} for each in names + made))], "xyxy-1")
    keys = [{*each} for each in row_keys(rows, range(8))]
    assert keys[0] == keys[1] == keys[2] and keys[3] and not keys[0] & keys[3]
    assert keys[4] & keys[5] and not keys[6] & keys[7]


def test_held_out_rows_take_no_weights(tmp_path):
    with pytest.raises(UserError, match="--valid-data-path takes no weights"):
        open_set(["0.5", tmp_path / "a.jsonl", "0.5", tmp_path / "b.jsonl"], splits=HELD_OUT)
