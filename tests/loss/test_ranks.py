import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def results(tmp_path_factory, emulated_library):
    """What each of the four ranks of ranks.py wrote: each case's failures, by group size and path."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.loss.ranks", folder, emulated_library]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=900)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("path", ["pytorch", "kernels"])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_rank_agrees_with_float64(results, ranks, path):
    cases = [case for of_rank in results for case in of_rank[f"{ranks} {path}"]]
    assert len(cases) >= 30 * ranks
    assert [failure for case in cases for failure in case] == []
