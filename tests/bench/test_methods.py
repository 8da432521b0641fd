"""`opdv bench methods`."""

from tests.processes import Forked
from tests.test_examples import own  # noqa: F401


def test_the_method_table_takes_a_folder_and_never_mixes_two(own, tmp_path):  # noqa: F811
    command = "bench", "methods", "--data", *own, "--output", tmp_path / "table", "--runs", "opd-v", "sft"
    table = [line.split("|") for line in Forked(*command).ends().splitlines() if line.startswith("|")]
    assert [row[1].strip() for row in table[2:]] == ["opd-v", "sft"] and " to " in table[3][6]
    with (own[0] / "train.jsonl").open("a") as file:
        file.write((own[0] / "test.jsonl").read_text())
    assert "trained on other rows" in Forked(*command).ends(2)
