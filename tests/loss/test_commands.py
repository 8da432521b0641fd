"""`opdv bench loss`."""

import json

import torch

from megatron_opdv.bench import loss, loss_contenders

SMALL = ["--tokens", "8", "--hidden-size", "16", "--vocab-size", "5000", "--repeats", "1", "--device", "cpu"]


def test_benchmark_reports_each_contender_or_why_not(capsys, monkeypatch):
    def missing(name):
        raise ImportError("no Liger here")

    monkeypatch.setattr(loss_contenders, "_compiled", missing)
    loss.main([*SMALL, "--peers", "eager", "liger", "--json"])
    *table, last = capsys.readouterr().out.splitlines()
    results = json.loads(last)["results"]
    assert [*results] == ["floor", "ours", "ours_in_training", "eager"]
    assert all(0 < result["seconds"] < 100 and result["peak_mb"] > 0 for result in results.values())
    assert table[-1] == "Not run: Liger's chunked JSD (ImportError: no Liger here)."


def test_contenders_compute_the_same_gradients():
    contenders = loss_contenders.Contenders(8, 16, 500, 100, torch.device("cpu"), torch.float32)
    seen = []
    contenders._backward = lambda loss: seen.append((loss, *torch.autograd.grad(loss, contenders.hidden)))
    for name in ("eager", "eager_on_trusted", "ours", "ours_in_training"):
        getattr(contenders, name)()
        torch.testing.assert_close(seen[-1], seen[0])
