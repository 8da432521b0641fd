"""Two evaluations never write one journal."""

import pytest

from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.output import open_journal


def test_a_second_writer_is_refused_until_the_first_has_ended(tmp_path):
    path = tmp_path / "responses.jsonl"
    with open_journal(path) as first:
        first.add({"row": 0})
        with pytest.raises(UserError) as refusal, open_journal(path):
            pass
        first.add({"row": 1})
    assert str(refusal.value) == f"another `opdv eval` is writing {path}. Wait for it to end."
    with open_journal(path) as second:
        assert list(second.records) == [0, 1]
