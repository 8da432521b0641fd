"""Data sets as the `datasets` library stores them give the same rows as JSON lines."""

import io
import json
import shutil
import socket
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import huggingface_hub
import pyarrow as pa
import pytest

from megatron_opdv.data import readers
from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.split_names import HELD_OUT
from megatron_opdv.errors import RowError, UserError
from tests.data.samples import check, encoded, noise, write_jsonl

IMAGE = encoded(noise(120, 80))
FIELDS = {"question": "Which?", "bbox": [10, 20, 50, 50]}


@pytest.fixture(autouse=True)
def own_cache_and_no_network(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def labelled(*labels):
    """Return a data set with one row for each class number, whose classes are "van" and "bicycle"."""
    features = {
        "image": datasets.Image(),
        "question": datasets.Value("string"),
        "bbox": datasets.List(datasets.Value("int64")),
        "answer": datasets.ClassLabel(names=["van", "bicycle"]),
    }
    records = [FIELDS | {"image": {"bytes": IMAGE, "path": None}, "answer": label} for label in labels]
    return datasets.Dataset.from_list(records, datasets.Features(features))


def answers(path, **options):
    """Open the path with these options of `open_set`, and return the answer of each row."""
    rows = open_set([path], **options)
    return [rows[index].answer for index in range(len(rows))]


def write_tar(path, members):
    """Write a tar of `members`, by name: bytes as they are, and anything else as JSON. Returns `path`."""
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_class_numbers_in_parquet_are_their_names(tmp_path):
    labelled(0, 1, -1).rename_column("answer", "label").to_parquet(tmp_path / "a.parquet")
    assert answers(tmp_path / "a.parquet", column=["answer=label"]) == ["van", "bicycle", None]


def test_lists_of_classes_and_of_json_are_decoded(tmp_path):
    features = {
        "messages": datasets.List(datasets.Json()),
        "answers": datasets.List(datasets.ClassLabel(names=["van", "bus", "car"])),
    }
    record = {"messages": [{"role": "user", "content": "Which?"}], "answers": [2, 0]}
    datasets.Dataset.from_list([record], datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    row = open_set([tmp_path / "a.parquet"])[0]
    assert (row.problem, row.answers) == ("Which?", ("car", "van"))


def test_a_saved_data_set_keeps_its_splits_and_its_fingerprint_when_moved(tmp_path):
    folder = tmp_path / "set"
    datasets.DatasetDict(train=labelled(0, 1, 1), test=labelled(0, 0)).save_to_disk(
        folder, num_shards={"train": 2, "test": 1}
    )
    datasets.load_from_disk(folder)["train"].map(lambda row: {"extra": 1})  # leaves a cache file there
    assert answers(folder) == answers(folder / "train") == ["van", "bicycle", "bicycle"]
    assert answers(folder / "train/data-*.arrow") == ["van", "bicycle", "bicycle"]
    assert answers(folder, splits=HELD_OUT) == ["van", "van"]
    rows = open_set([folder])
    assert (rows[2].images, rows[2].bbox) == ((IMAGE,), (10, 20, 50, 50))
    assert check(folder) == 0
    assert open_set([shutil.copytree(folder, tmp_path / "copy")]).fingerprint == rows.fingerprint
    assert open_set([folder / "test"]).fingerprint != rows.fingerprint

    (tmp_path / "copy/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match="copy/train cannot be read"):
        open_set([tmp_path / "copy"])


def test_a_feather_file_is_read_anew_when_it_changes(tmp_path):
    path = tmp_path / "rows[1].arrow"
    for answer in ("first", "second one"):
        table = pa.Table.from_pylist([{"question": "Which?", "answer": answer}])
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
        assert answers(path) == [answer]


def test_webdataset_samples_need_not_be_like_the_first(tmp_path):
    members = {}
    for number in range(6):
        members[f"{number}.png"] = IMAGE
        members[f"{number}.json"] = {"question": "Which?", "answer": number, "image": "gone.png"}
    jpeg = encoded(noise(120, 80), "JPEG")
    members["6.JPG"] = jpeg
    members["6.json"] = {"question": "Which?", "answer": "007", "bbox": [10.5, 20, 50, 50]}
    members["7.1.jpg"] = jpeg
    members["7.0.png"] = IMAGE
    members["7.teacher_image.png"] = IMAGE
    members["7.question.txt"] = b"Same?\n"
    members["7.json"] = {"answer": 1234567.891}
    members["7.cls"] = b"3"
    write_tar(tmp_path / "train-0.tar", members)
    write_tar(tmp_path / "val-0.tar", {"0.png": IMAGE, "0.json": FIELDS | {"answer": "held"}})
    (tmp_path / "sizes.json").write_text('{"train-0.tar": 8}')

    rows = open_set([tmp_path])
    assert answers(tmp_path) == ["0", "1", "2", "3", "4", "5", "007", "1234567.891"]
    assert rows[0].images == (IMAGE,)
    assert (rows[6].images, rows[6].bbox) == ((jpeg,), (10.5, 20, 50, 50))
    assert (rows[7].images, rows[7].teacher_images) == ((IMAGE, jpeg), (IMAGE,))
    assert rows[7].problem == "<image>\n<image>\nSame?"
    assert answers(tmp_path, splits=HELD_OUT) == ["held"]


@pytest.mark.parametrize(
    "members", [{"0.png": IMAGE}, {"0.png": IMAGE, "0.json": b"{broken"}], ids=["images alone", "bad JSON"]
)
def test_a_tar_that_is_no_webdataset_is_refused(tmp_path, members):
    with pytest.raises(UserError, match=r"a\.tar cannot be read .*give a WebDataset shard"):
        open_set([write_tar(tmp_path / "a.tar", members)])


def test_an_image_folder_has_the_images_that_datasets_finds_and_keeps_its_answers_as_text(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "0.png").write_bytes(IMAGE)
        (tmp_path / split / "crop.png").write_bytes(IMAGE)
        (tmp_path / split / "metadata.csv").write_text(
            "file_name,teacher_image_file_name,question,answer\n0.png,crop.png,Which?,007\n"
        )
    theirs = datasets.load_dataset("imagefolder", data_dir=str(tmp_path))
    for split, options in ("train", {}), ("test", {"splits": HELD_OUT}):
        row = open_set([tmp_path], **options)[0]
        record = theirs[split].data.to_pylist()[0]
        assert str(row.images[0]) == record["image"]["path"]
        assert str(row.teacher_images[0]) == record["teacher_image"]["path"]
        assert row.answer == "007"


def test_file_name_is_no_image_outside_an_image_folder(tmp_path):
    rows = open_set([write_jsonl(tmp_path / "a.jsonl", [FIELDS | {"file_name": "0.png"}])])
    with pytest.raises(RowError, match="--column images=file_name"):
        rows[0]


def test_a_hub_name_takes_the_split_of_its_side(tmp_path, monkeypatch):
    """A folder in the layout of a repository stands in for the hub."""
    repository = tmp_path / "repository"
    for split, labels in {"train": [0, 1], "val": [1], "test": [0]}.items():
        labelled(*labels).to_parquet(repository / f"data/{split}-00000-of-00001.parquet")
    load_dataset = datasets.load_dataset

    def load_from_folder(name, *arguments, **options):
        assert name == "someone/signs"
        return load_dataset(str(repository), *arguments, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(readers, "hub_answers", lambda name: True)
    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    assert answers("someone/signs") == ["van", "bicycle"]
    assert answers("someone/signs", splits=HELD_OUT) == ["bicycle"]
    assert answers("someone/signs:default:test") == ["van"]
    assert open_set(["someone/signs"]).fingerprint != open_set(["someone/signs::test"]).fingerprint
    assert check("someone/signs") == 0
    with pytest.raises(UserError, match="no single `dev` split, but train"):
        open_set(["someone/signs::dev"])
    with pytest.raises(UserError, match="To choose a subset"):
        open_set(["someone/signs:other"])


@pytest.mark.parametrize("path", ["data/trian", "dta/train.jsonl", "dta/a/b", "trian", "../dta/train"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, path):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(readers, "hub_answers")
    with pytest.raises(UserError, match=f"^data file {path} does not exist$"):
        open_set([path])


class EmptyHub(BaseHTTPRequestHandler):
    """A hub that has no repository."""

    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


def test_a_name_that_the_hub_lacks_or_cannot_be_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(UserError, match="dta/train does not exist, and the hub has no such data set"):
            open_set(["dta/train"])
        server.shutdown()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(
            huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}"
        )
        with pytest.raises(UserError, match="dta/train does not exist, the hub cannot be reached"):
            open_set(["dta/train"])
