"""Vision-OPD-6K's layout is the one that its data card and its authors' prepare_data.py describe."""

import gzip
import io
import shutil
import subprocess
import tarfile

import huggingface_hub
import pytest

from megatron_opdv.cli import main
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.sets.archives import unpack
from megatron_opdv.data.views import Sample, positive_view
from megatron_opdv.errors import UserError
from tests.data.samples import noise, write_jsonl


def publish(folder, compress=True):
    """Write a copy of the repository with three rows in `folder`, and return the folder."""
    names = ("images", "teacher_images", "original_images")
    tar_flags = "-czf" if compress else "-cf"
    for seed, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for row in range(3):
            noise(40, 30, seed * 10 + row).save(folder / name / f"{row}.png")
        script = f"tar {tar_flags} {name}.tar.gz ./*.png && rm *.png"
        if name == "images":  # this archive is published in numbered parts
            script += " && split -d -b 4000 images.tar.gz images.tar.gz && rm images.tar.gz"
        subprocess.run(script, shell=True, cwd=folder / name, check=True)

    common = {
        "bbox": [1, 2, 30, 20],
        "problem": "<image>\nWhy?",
        "answer": "B",
        "extra_info": {"answer": "B"},
    }
    records = []
    for row in range(3):
        images = {name: [f"{name}/{row}.png"] for name in names}
        records.append(images | common)
    write_jsonl(folder / "train.jsonl", records)
    return folder


def fetch(*arguments):
    """Run `opdv data fetch` with these arguments, and return its exit status."""
    return main(["data", "fetch", *map(str, arguments)])


def assert_ready(folder):
    """Check that the last row of the fetched data set has the images that `publish` gave it."""
    sample = Sample(open_rows(folder / "train.jsonl")[2])
    assert sample.images == (noise(40, 30, 2),)
    assert positive_view("zoom", sample).images == (noise(40, 30, 12),)


@pytest.mark.parametrize(("target", "compress"), [("ready", True), ("copy", False)])
def test_a_local_copy_is_unpacked_and_kept(target, compress, tmp_path):
    source = publish(tmp_path / "copy", compress)
    archives = set(source.glob("*/*"))
    assert fetch(tmp_path / target, "--source", source) == 0
    assert_ready(tmp_path / target)
    assert archives <= set(source.glob("*/*"))


def test_a_broken_download_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    hub, asked = publish(tmp_path / "hub"), []

    def snapshot_download(name, *, repo_type, local_dir, allow_patterns):
        assert (name, repo_type) == ("yuanqianhao/Vision-OPD-6K", "dataset")
        asked.append(allow_patterns.split("/")[0])
        if len(asked) == 3:
            raise ConnectionError("reset")
        for file in hub.glob(allow_patterns):
            (local_dir / file.parent.relative_to(hub)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, local_dir / file.relative_to(hub))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert fetch(tmp_path / "ready") == 2 and "(reset)" in capsys.readouterr().err
    assert fetch(tmp_path / "ready") == 0
    assert asked == ["train.jsonl", "images", "teacher_images", "teacher_images"]
    assert_ready(tmp_path / "ready")
    assert not list((tmp_path / "ready").rglob("*.tar.gz*"))
    (tmp_path / "mine").mkdir()
    mine = write_jsonl(tmp_path / "mine/train.jsonl", [{"problem": "mine"}])
    assert fetch(mine.parent) == 2 and "already has another" in capsys.readouterr().err
    assert open_rows(mine)[0].problem == "mine" and not (mine.parent / "images").exists()


@pytest.mark.parametrize(("part", "cause"), [(1, "lacks part 01"), (-1, "damaged, or one of its parts")])
def test_a_missing_part(part, cause, tmp_path, capsys):
    source = publish(tmp_path / "copy")
    sorted(source.glob("images/*"))[part].unlink()
    assert fetch(tmp_path / "ready", "--source", source) == 2
    assert cause in capsys.readouterr().err


def archive(path, name, kind=tarfile.REGTYPE, content=b"", link=""):
    """Write a tar.gz with one member, and return its list of parts, as `unpack` takes it."""
    member = tarfile.TarInfo(name)
    member.type = kind
    member.size = len(content)
    member.linkname = link
    with tarfile.open(path, "w:gz") as file:
        file.addfile(member, io.BytesIO(content))
    return [path]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../outside/x", tarfile.REGTYPE),
        ("{outside}/x", tarfile.REGTYPE),
        ("door/x", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_an_archive_cannot_leave_its_folder(name, kind, tmp_path):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir()
    (inside / "door").symlink_to(outside)
    with pytest.raises(UserError, match="it is refused"):
        unpack(archive(tmp_path / "a.tar.gz", name.format(outside=outside), kind, link=str(outside)), inside)
    assert not list(outside.iterdir()) and [file.name for file in inside.iterdir()] == ["door"]


def test_an_archive_that_claims_a_huge_file_is_refused_before_writing(tmp_path):
    member = tarfile.TarInfo("huge")
    member.size = 2**32
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(UserError, match="100 times its size"):
        unpack([tmp_path / "a.tar.gz"], tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_flipped_bit_is_noticed(tmp_path):
    (path,) = archive(tmp_path / "a.tar.gz", "x", content=b"precious")
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), 0).replace(b"precious", b"precioux"))
    with pytest.raises(UserError, match=r"damaged.*CRC"):
        unpack([path], tmp_path / "out")
