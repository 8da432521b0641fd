"""Every kind of push to real vLLM, for Qwen2.5-VL and the Gemmas. Each family's tests share one server."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.types import View
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model
from tests.conftest import FURTHER_FAMILIES
from tests.processes import train_each
from tests.rollout.real_server import RealServer, needs_vllm, write_model
from tests.rollout.samples import SMALL, metrics, noise, path_flags
from tests.rollout.vllm.test_real_vllm import VIEW, Sampler

pytestmark = [needs_vllm, pytest.mark.slow]

ROUNDING = 1e-4
# In this order. From the third on, each finds the server's weights changed, and must restore the frozen ones.
TURNS = {
    "adapters": "--lora-rank=4 --lr=3e-3",
    "weights": "--vision-encoder=trained",
    "adapters again": "--lora-rank=4 --lr=3e-3",
    "merged": "--lora-rank=4 --lr=3e-3 --vision-encoder=trained",
}
STEPS = 3


@pytest.fixture(scope="module", params=FURTHER_FAMILIES)
def served(request, tmp_path_factory):
    """Yield a running server that takes adapters, and its model."""
    folder = write_model(tmp_path_factory.mktemp("model"), request.param, tied=True)
    flags = "--lora-rank=4", "--max-model-len=2048"
    with RealServer(folder, tmp_path_factory.mktemp("log") / "server.log", *flags) as server:
        yield SimpleNamespace(server=server, model=find_model(folder))


def test_adapters_full_weights_and_merged_weights_take_turns(served, tmp_path):
    commands = []
    for name, flags in TURNS.items():
        (tmp_path / name).mkdir()
        paths = path_flags(served.model.folder, tmp_path / name)
        sizes = *SMALL, f"--train-iters={STEPS}", "--global-batch-size=1"
        commands.append([*paths, f"--rollout-url={served.server.url}", *sizes, *flags.split()])
    assert train_each(1, commands, tmp_path) == [None] * len(commands)

    gaps = {name: max(metrics(tmp_path / name, "rollout_logprob_gap")) for name in TURNS}
    print(served.model.family, gaps)
    assert max(gaps.values()) < ROUNDING
    assert all(min(metrics(tmp_path / name, "grad_norm")) > 0 for name in TURNS)
    # Two of the runs send adapters alone: before their first step, and after each.
    assert served.server.log.read_text().count("Loaded new LoRA adapter") == 2 * (STEPS + 1)


def test_a_push_of_any_part_gives_transformers_logprobs(served, tmp_path):
    sampler = Sampler(served.server.url, served.model, tmp_path)
    assert sampler.gap() < ROUNDING
    generator = torch.Generator().manual_seed(0)
    for version, part in enumerate(["embed_tokens", "vis", "language_model.layers."], start=1):
        changed = [(name, weight) for name, weight in sampler.reference.named_parameters() if part in name]
        for _, weight in changed:
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=weight.abs().mean().item() / 4)
        assert sampler.gap() > 2 * ROUNDING, part
        sampler.engine.update_weights(iter(changed), version)
        assert sampler.gap() < ROUNDING, part


def test_limits_and_every_kind_of_prompt(served, tmp_path):
    # Gemma 3 takes no limit. This one is above Gemma 4's own: 140 tokens, and not 70.
    limits = None if served.model.family == "gemma3" else ImageLimits(max_pixels=140 * 8**2)
    sampler = Sampler(served.server.url, served.model, tmp_path, limits)
    two = View(" <image><image>\n\n是什么? \n", (noise(300, 40), noise(9, 12)))
    for view in (VIEW, two, View("No image.")):
        assert sampler.gap(view) < ROUNDING


def test_a_model_whose_images_attend_both_ways_is_refused(served, tmp_path):
    if served.model.family == "qwen2_5_vl":
        pytest.skip("its images are always causal")
    config = copy.deepcopy(served.model.config)
    if served.model.family == "gemma3":
        config.mm_tokens_per_image = 16
    else:
        config.text_config.use_bidirectional_attention = "vision"
    with pytest.raises(UserError, match="is vLLM's CPU backend, which would give wrong answers"):
        Sampler(served.server.url, replace(served.model, config=config), tmp_path)
