"""Folders as earlier releases wrote them. Never write these again: they stand for what users have stored."""

import shutil
from pathlib import Path

import pytest


def unpack(name, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.tar.xz"), folder, filter="data")
    return folder


@pytest.fixture
def first_release(tmp_path):
    """What 2218fc0 wrote.

    `run` stopped after the first of two steps, on `model` and `data`, replaying `rollouts`.
    `metrics.jsonl` is what it had after both.
    """
    return unpack("format_1", tmp_path / "first")


@pytest.fixture
def second_release(tmp_path):
    """What a34f5a1 wrote.

    The runs `full` and `adapters` stopped after the first of two steps, on `model` and `data`, under --split.
    `NAME_metrics.jsonl` is what each had after both. `eval` has the responses of `model` to `data`.
    """
    return unpack("format_2", tmp_path / "second")


@pytest.fixture
def third_release(tmp_path):
    """What 9ab45fd wrote: as `second_release` without `adapters`, and the rows `made` from `source`."""
    return unpack("format_2_with_split", tmp_path / "third")


@pytest.fixture
def made_rows(tmp_path):
    """What `opdv data make` of a34f5a1 wrote from the four photos in `source`.

    `finished` is whole, and `unfinished` was interrupted after two photos.
    """
    return unpack("made_rows_1", tmp_path / "made")
