"""Atomic writes, and reading files that a crash has cut."""

import pytest

from megatron_opdv.storage import Line, read_lines, replacing

pytestmark = pytest.mark.fast


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "file"
    target.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(target) as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == "old"


def test_lines_know_their_offsets_past_blank_and_damaged_ones(tmp_path):
    path = tmp_path / "lines.jsonl"
    path.write_bytes(b'{"a": 1}\n\n[2]\n{"b"')
    assert list(read_lines(path)) == [
        Line(number=1, offset=0, record={"a": 1}, ended=True),
        Line(number=3, offset=10, record=None, ended=True),
        Line(number=4, offset=14, record=None, ended=False),
    ]
