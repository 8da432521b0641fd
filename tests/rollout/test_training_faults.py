"""Two data-parallel ranks against a server that misbehaves: no hang, and no step lost."""

import pytest

from megatron_opdv.bench import overlap
from tests.rollout.fake_server import CHAT
from tests.rollout.samples import SMALL, metrics, train, write_rows


@pytest.mark.parametrize("mode", [[], pytest.param(["--overlap-rollouts"], marks=pytest.mark.slow)])
def test_the_run_goes_on_then_saves_and_stops_then_resumes(fake_server, tmp_path, mode):
    server = fake_server()
    # The check takes one request and each step two, apart from those that are repeated.
    server.faults[CHAT] = [None, 500, "hang", None, None, "cut", None, None, "restart"]
    server.faults["/reset_mm_cache"] = [None] * 5 + [500] * 4
    flags = ["--max-logprob-gap", "99", "--rollout-timeout", "5", "--train-iters", "6", *mode]

    status, output = train(server.model.folder, server.url, tmp_path, *flags, processes=2)
    assert not server.faults[CHAT]
    assert status == 1 and f"error: {server.url}/reset_mm_cache answered 500" in output, output
    assert "lacks the current weights" in output
    done = int((tmp_path / "run/latest_checkpointed_iteration.txt").read_text())
    assert 4 <= done < 6 and metrics(tmp_path, "step") == list(range(1, done + 1))

    status, output = train(server.model.folder, server.url, tmp_path, *flags)
    assert status == 0, output
    assert metrics(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_the_benchmark_prints_both_runs(fake_server, tmp_path, monkeypatch, capsys):
    server = fake_server()
    monkeypatch.chdir(tmp_path)
    flags = ["--hf-model", str(server.model.folder), "--data-path", str(write_rows(tmp_path / "data"))]
    overlap.main([*flags, "--rollout-url", server.url, "--steps", "1", "--max-logprob-gap", "99", *SMALL[:6]])
    plain, overlapped = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (plain[0], plain[-1], overlapped[0]) == ("on-policy", "1.00", "overlap")
    assert len(server.bodies(CHAT)) == 2 * (1 + 3 * 2)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
