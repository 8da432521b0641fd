"""A run's model/ loses no file, and shares none with the source."""

import shutil

import pytest

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model
from megatron_opdv.models.trainable import Trainable


def keep(run, folder, *flags):
    """Make or repair the copy in `run` of the model in `folder`, as a start with these flags does."""
    source = find_model(folder)
    settings = parse_settings(["--hf-model=m", "--data-path=d", "--save=s", *flags])
    model_copy.write_copy(run, source, Trainable.of(settings, family_of(source.config)), source.fingerprint)


def contents(folder):
    """Return the bytes of each file but the index, by name."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != model_copy.INDEX}


@pytest.fixture
def source(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_vl", True), tmp_path / "source")
    (folder / "LICENSE").write_text("Free.")
    return folder


@pytest.fixture
def copy(source, tmp_path):
    keep(tmp_path / "run", source, "--lora-rank=2")
    return tmp_path / "run/model"


@pytest.mark.parametrize("through_links", [False, True])
@pytest.mark.parametrize("change", ["edit", "delete", "no index", "other config"])
def test_the_copy_as_its_own_source_loses_nothing(source, copy, tmp_path, change, through_links):
    shutil.rmtree(source)
    (copy / "notes.txt").write_text("Mine.")
    if change == "edit":
        (copy / "generation_config.json").write_text((copy / "generation_config.json").read_text() + "\n")
    elif change == "other config":
        (copy / "config.json").write_text((copy / "config.json").read_text().replace("{", '{"a": 1,', 1))
    else:
        (copy / ("LICENSE" if change == "delete" else model_copy.INDEX)).unlink()
    named = copy
    if through_links:
        named = tmp_path / "links"
        named.mkdir()
        for path in copy.iterdir():
            (named / path.name).symlink_to(path)
    before = contents(copy)
    keep(copy.parent, named, "--lora-rank=2")
    assert contents(copy) == before
    model_copy.verify(copy)


def test_a_repair_keeps_what_the_user_added(source, copy):
    (copy / "notes.txt").write_text("Mine.")
    (copy / "model.safetensors").write_bytes(b"cut")
    keep(copy.parent, source, "--lora-rank=2")
    assert contents(copy) == contents(source) | {"notes.txt": b"Mine."}


def test_writing_over_the_source_leaves_the_copy(source, copy):
    before = contents(copy)
    for path in source.iterdir():
        path.write_bytes(b"new")
    assert contents(copy) == before


def link_as_earlier_releases_did(source, copy):
    (copy / "model.safetensors").unlink()
    (copy / "model.safetensors").hardlink_to(source / "model.safetensors")


def test_a_resume_ends_an_old_hard_link(source, copy):
    link_as_earlier_releases_did(source, copy)
    keep(copy.parent, source, "--lora-rank=2")
    (source / "model.safetensors").write_bytes(b"new")
    model_copy.verify(copy)


def test_the_repair_of_an_old_hard_link_spares_the_users_new_file(source, copy, tiny_model):
    link_as_earlier_releases_did(source, copy)
    (source / "model.safetensors").write_bytes(b"new")
    with pytest.raises(UserError, match=r"hard link.*First delete"):
        model_copy.verify(copy)
    keep(copy.parent, tiny_model("qwen3_vl", True), "--lora-rank=2")
    model_copy.verify(copy)
    assert (source / "model.safetensors").read_bytes() == b"new"


def test_nothing_of_another_model_stays(copy, tiny_model, tmp_path):
    keep(copy.parent, tiny_model("smolvlm"))
    keep(tmp_path / "fresh", tiny_model("smolvlm"))
    assert contents(copy).keys() == contents(tmp_path / "fresh/model").keys()
