"""Engines for fake servers, and the check that one draws."""

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.rollout.vllm.engine import VllmEngine
from tests.rollout.samples import question


def connect(*servers, folder=None, **options):
    """Return an engine for these fake servers. With a `folder`, it pushes weights through that."""
    urls = tuple(server.url for server in servers)
    first = servers[0]
    return VllmEngine(ServerOptions(urls, **options), first.model, first.prompts, push_dir=folder)


def assert_draws(engine, server, count=1):
    """Send `count` requests, and assert that each gets what a healthy fake server answers."""
    prompt = server.prompts.build(question())
    requests = [Request(prompt, seed=row, row=row) for row in range(count)]
    end_id = server.model.end_ids[0]
    expected = [[Response((row, end_id), (-5.0, -5.0))] * 2 for row in range(count)]
    assert engine.generate(requests, Sampling(2, 4)) == expected
