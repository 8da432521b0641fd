"""`opdv bench loss`."""

import json
from types import SimpleNamespace

import pytest
import torch

from megatron_opdv.bench import loss, loss_contenders, meters

pytestmark = pytest.mark.fast

SMALL = ["--tokens", "8", "--hidden-size", "16", "--vocab-size", "5000", "--repeats", "1", "--device", "cpu"]


def test_benchmark_reports_each_contender_or_why_not(capsys, monkeypatch):
    def missing(name):
        raise ImportError("no Liger here")

    # Each contender does its real work, then takes a known time on a fake clock, and a known memory.
    costs, clock = {"floor": 2, "ours": 4, "ours_in_training": 3, "eager": 10}, []
    for name, cost in costs.items():

        def costly(self, real=getattr(loss_contenders.Contenders, name), cost=cost):  # noqa: B008
            real(self)
            clock.append(cost)
            torch.empty(cost * 2**24, dtype=torch.uint8)

        monkeypatch.setattr(loss_contenders.Contenders, name, costly)
    monkeypatch.setattr(meters, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    monkeypatch.setattr(loss_contenders, "_compiled", missing)
    loss.main([*SMALL, "--peers", "eager", "liger", "--json"])
    *table, last = capsys.readouterr().out.splitlines()
    results = json.loads(last)["results"]
    assert results == {name: {"seconds": cost, "peak_mb": 16 * cost} for name, cost in costs.items()}
    assert "| eager formula | 10000.0 | 2.50 | 5.00 | 160 |" in table
    assert table[-1] == "Not run: Liger's chunked JSD (ImportError: no Liger here)."


def test_contenders_compute_the_same_gradients():
    contenders = loss_contenders.Contenders(8, 16, 500, 100, torch.device("cpu"), torch.float32)
    seen = []
    contenders._backward = lambda loss: seen.append((loss, *torch.autograd.grad(loss, contenders.hidden)))
    for name in ("eager", "eager_on_trusted", "ours", "ours_in_training"):
        getattr(contenders, name)()
        torch.testing.assert_close(seen[-1], seen[0])
