import pytest

from tests.data.samples import GOOD, encoded, noise, write_jsonl


@pytest.fixture
def data(tmp_path):
    noise(120, 80).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(encoded(noise(120, 80))[:999])
    return lambda *changes: write_jsonl(tmp_path / "a.jsonl", [GOOD | change for change in changes])
