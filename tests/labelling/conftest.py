import pytest

from tests.labelling.sources import make


@pytest.fixture
def source(tmp_path):
    """An empty folder for photos and annotations."""
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    """The path of an output folder, which does not exist yet."""
    return tmp_path / "out"


@pytest.fixture
def refused(out, capsys):
    """refused(source, flags...) is the message of a command that must exit with 2."""

    def run(source, *flags):
        assert make(source, out, *flags) == 2
        return capsys.readouterr().err

    return run
