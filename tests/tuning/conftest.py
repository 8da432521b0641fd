import json

import pytest

from tests.data.samples import noise


@pytest.fixture
def write_source(tmp_path):
    """write_source(training, held_out, **fields) writes train.jsonl and test.jsonl in a folder."""

    def write(training=5, held_out=3, **fields):
        folder = tmp_path / "my rows"
        folder.mkdir()
        lines = []
        for index in range(training + held_out):
            noise(120, 90, index).save(folder / f"{index}.png")
            row = {
                "images": [f"{index}.png"],
                "problem": "<image>What?",
                "bbox": [9, 9, 80, 30],
                "answer": "7",
            }
            lines.append(json.dumps(row | fields) + "\n")
        (folder / "train.jsonl").write_text("".join(lines[:training]))
        (folder / "test.jsonl").write_text("".join(lines[training:]))
        return folder

    return write
