from functools import cache

import pytest

from megatron_opdv.models.hub import find_model, load_prompt_builder
from tests.rollout.fake_server import FakeServer


@pytest.fixture
def fake_server(tiny_model, monkeypatch):
    """Return a function that starts a FakeServer of a tied Qwen3.5 model. All stop after the test."""
    monkeypatch.setattr("megatron_opdv.rollout.vllm.servers.FIRST_PAUSE", 0.01)
    started = []

    def start():
        model, prompts = _model_and_prompts(tiny_model("qwen3_5", tied=True))
        server = FakeServer(model, prompts)
        started.append(server)
        return server

    yield start
    for server in started:
        server.closing.set()
        server.stop()


@cache
def _model_and_prompts(folder):
    return find_model(folder), load_prompt_builder(folder)
