import pytest

from tests.data.samples import GOOD, encoded, noise, write_jsonl


@pytest.fixture
def data(tmp_path):
    """A function that writes a.jsonl and returns its path. Each argument is a row, as its changes to GOOD.

    Beside the file are a.png, which GOOD names, and cut.png, which is cut short.
    """
    image = noise(120, 80)
    image.save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(encoded(image)[:999])

    def write(*changes):
        records = [GOOD | change for change in changes]
        return write_jsonl(tmp_path / "a.jsonl", records)

    return write
