"""The engine and the trainer against real vLLM, with transformers as the reference."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForImageTextToText

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.types import View
from megatron_opdv.errors import RunError
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.rollout.vllm.engine import VllmEngine
from tests.conftest import EXPERT_FAMILIES
from tests.rollout.real_server import SERVER_ENVIRONMENT, RealServer, needs_vllm, write_model
from tests.rollout.samples import metrics, noise, start_training, train

pytestmark = needs_vllm
MODELS = [
    pytest.param(("qwen3_vl", True), id="qwen3_vl-tied"),
    pytest.param(("qwen3_vl", False), id="qwen3_vl", marks=pytest.mark.slow),
    pytest.param(("qwen2_5_vl", True), id="qwen2_5_vl-tied", marks=pytest.mark.slow),
    pytest.param(("smolvlm", True), id="smolvlm-tied", marks=pytest.mark.slow),
    pytest.param(("qwen3_5", True), id="qwen3_5-tied", marks=pytest.mark.slow),
]
# Longer than a block of the prefix cache, so that a cache that is not reset shows.
VIEW = View("Look: <image>\n" + "What is it? " * 30, (noise(211, 150),))


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    """Yield a running server, its model, and the gap that rounding alone may cause."""
    family, tied = request.param
    bf16 = family == "qwen3_5"  # vLLM's Gated DeltaNet kernel for the CPU takes nothing else
    if bf16 and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("needs a CPU with bf16")
    folder = write_model(tmp_path_factory.mktemp("model"), family, tied)
    # Defaults that would make every response the same, and a server that obeys them.
    path = folder / "generation_config.json"
    hidden = {"do_sample": True, "top_k": 1, "top_p": 0.01, "min_p": 0.99, "repetition_penalty": 2.0}
    path.write_text(json.dumps(json.loads(path.read_text()) | hidden))
    flags = ["--generation-config", "auto", "--dtype", "bfloat16" if bf16 else "float32"]
    with RealServer(folder, tmp_path_factory.mktemp("log") / "server.log", *flags) as server:
        yield SimpleNamespace(server=server, model=find_model(folder), rounding=0.05 if bf16 else 1e-4)


class Sampler:
    """An engine, and the transformers model whose weights it is given."""

    def __init__(self, url, model, folder, limits=None):
        self.model = model
        self.prompts = load_prompt_builder(model.folder, limits)
        self.reference = AutoModelForImageTextToText.from_pretrained(model.folder, dtype=torch.float32)
        self.reference.requires_grad_(False)
        options = ServerOptions((url,), bucket_mb=0.2)
        self.engine = VllmEngine(options, model, self.prompts, push_dir=folder)
        self.engine.check(self.prompts.build(VIEW))
        self.engine.update_weights(self.reference.named_parameters(), 0)

    def draw(self, sampling, view=VIEW, seed=1):
        """Return the server's responses to one view."""
        request = Request(self.prompts.build(view), seed, row=0)
        return self.engine.generate([request], sampling)[0]

    def logprobs(self, response, view=VIEW):
        """Return the reference's log-probabilities along a response, [response tokens, vocabulary]."""
        prompt = self.prompts.build(view)
        token_ids = torch.cat([prompt.token_ids, torch.tensor(response.token_ids)])[None]
        inputs = dict(prompt.pixels)
        if self.model.family != "smolvlm":
            inputs["mm_token_type_ids"] = (token_ids == self.model.config.image_token_id).int()
        logits = self.reference(token_ids, **inputs).logits
        return logits[0, len(prompt.token_ids) - 1 : -1].log_softmax(-1)

    def gap(self, view=VIEW):
        """Return the mean difference between the server's log-probabilities and the reference's."""
        differences = []
        for response in self.draw(Sampling(3, 8, temperature=1.5), view):
            positions = range(len(response.token_ids))
            expected = self.logprobs(response, view)[positions, response.token_ids]
            differences.append(expected - torch.tensor(response.logprobs))
        return torch.cat(differences).abs().mean()


@pytest.fixture
def sampler(served, tmp_path):
    return Sampler(served.server.url, served.model, tmp_path)


@pytest.mark.parametrize("part", ["embed_tokens", "vis", "layers."])
def test_a_push_of_any_part_reaches_the_sampler(served, sampler, part):
    assert sampler.gap() < served.rounding  # and fills the prefix and encoder caches
    changed = [(name, weight) for name, weight in sampler.reference.named_parameters() if part in name]
    generator = torch.Generator().manual_seed(0)
    for _, weight in changed:
        weight.add_(torch.randn(weight.shape, generator=generator), alpha=weight.abs().mean().item())
    assert sampler.gap() > 2 * served.rounding
    sampler.engine.update_weights(iter(changed), 1)
    assert sampler.gap() < served.rounding


def test_a_push_that_broke_off_is_repaired_by_the_next_run(served, sampler, tmp_path):
    with pytest.raises(RunError, match="collective_rpc answered 500"):
        sampler.engine.update_weights([("model.no_such_layer.weight", torch.zeros(1))], 1)
    assert Sampler(served.server.url, served.model, tmp_path).gap() < served.rounding


def test_limits_and_every_kind_of_prompt(served, tmp_path):
    limits = ImageLimits(max_pixels=1024, splitting=served.model.family != "smolvlm")
    sampler = Sampler(served.server.url, served.model, tmp_path, limits)
    two = View(" <image><image>\n\n是什么? \n", (noise(300, 40), noise(9, 12)))
    for view in (VIEW, two, View("No image.")):
        assert sampler.gap(view) < served.rounding


def test_sampling_is_ours_alone(served, sampler):
    responses = sampler.draw(Sampling(32, 60, temperature=2.0), seed=2**63 - 1)
    assert len({response.token_ids[0] for response in responses}) > 16
    assert not {token for response in responses for token in response.token_ids} & {*served.model.banned_ids}
    assert {response.truncated for response in responses} == {True, False}
    for response in responses:
        ends = [place for place, token in enumerate(response.token_ids) if token in served.model.end_ids]
        assert ends == ([] if response.truncated else [len(response.token_ids) - 1])
        assert not response.truncated or len(response.token_ids) == 60


def test_more_prompt_tokens_than_one_batch_takes(served, sampler):
    if served.model.family == "qwen3_5":
        pytest.skip("vLLM's CPU backend dies on this")
    prompts = [sampler.prompts.build(View(f"{row} " + "What is it? " * 60)) for row in range(10)]
    drawn = sampler.engine.generate([Request(each, 1, 0) for each in prompts], Sampling(4, 2))
    assert [len(group) for group in drawn] == [4] * 10


def test_greedy_is_greedy_and_seeds_repeat(served, sampler):
    one, other = sampler.draw(Sampling(2, 24, temperature=0.0))
    assert one == other
    best = sampler.logprobs(one).index_fill(1, torch.tensor(served.model.banned_ids), -torch.inf).amax(1)
    assert (best - torch.tensor(one.logprobs)).abs().mean() < served.rounding
    ids = [[one.token_ids for one in sampler.draw(Sampling(4, 1), seed=seed)] for seed in (5, 5, 99)]
    assert ids[0] == ids[1] != ids[2]


def test_training_keeps_the_gap_at_rounding_level(served, tmp_path):
    status, output = train(served.model.folder, served.server.url, tmp_path, "--vision-encoder", "trained")
    assert status == 0, output
    assert min(metrics(tmp_path, "grad_norm")) > 0
    assert max(metrics(tmp_path, "rollout_logprob_gap")) < served.rounding


def test_a_server_that_takes_no_adapters_gets_merged_weights(served, tmp_path):
    status, output = train(served.model.folder, served.server.url, tmp_path, "--lora-rank=4", "--lr=3e-3")
    assert status == 0 and "opdv serve --lora-rank 4" in output, output
    assert max(metrics(tmp_path, "rollout_logprob_gap")) < served.rounding


def test_without_the_push_the_guard_fires(served, sampler, tmp_path):
    flags = ["--weight-push", "off", "--train-iters", "12"]
    status, output = train(served.model.folder, served.server.url, tmp_path, *flags)
    assert status == 1 and "the sampler has drifted" in output, output
    assert metrics(tmp_path, "rollout_logprob_gap")[0] < served.rounding


@pytest.mark.slow
@pytest.mark.parametrize("served", [("qwen3_vl", True)], indirect=True, ids=["qwen3_vl-tied"])
def test_a_server_killed_in_mid_run_and_started_again(served, tmp_path):
    process = start_training(
        served.model.folder, served.server.url, tmp_path, "--train-iters", "12", processes=2
    )
    process.wait_for(lambda: len(metrics(tmp_path, "step")) >= 2)
    served.server.kill()
    assert len(metrics(tmp_path, "step")) < 12
    served.server.start()
    status, output = process.result()
    assert status == 0 and "trying again" in output, output
    assert metrics(tmp_path, "step") == list(range(1, 13))
    assert max(metrics(tmp_path, "rollout_logprob_gap")) < served.rounding


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs a CPU with bf16")
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_experts_of_two_ranks_reach_the_server(tmp_path, family, monkeypatch):
    model, flags = write_model(tmp_path / "model", family, False), ["--expert-model-parallel-size=2"]
    dtype, rounding = ("bfloat16", 0.05) if family == "qwen3_5_moe" else ("float32", 1e-4)
    monkeypatch.setitem(SERVER_ENVIRONMENT, "PYTHONPATH", str(Path(__file__).with_name("extension")))
    repack = "--worker-extension-cls", "repack_experts.Extension"
    with RealServer(model, tmp_path / "server.log", "--dtype", dtype, *repack) as server:
        status, output = start_training(model, server.url, tmp_path, *flags, processes=2).result()
        assert status == 0, output
        (tmp_path / "unpushed").mkdir()
        stale = train(model, server.url, tmp_path / "unpushed", "--weight-push", "off", "--train-iters", "12")
    print(metrics(tmp_path, "rollout_logprob_gap"))
    assert max(metrics(tmp_path, "rollout_logprob_gap")) < rounding and "has drifted" in stale[1]


@pytest.mark.slow
def test_real_smolvlm(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    flags = ["--no-image-splitting", "--lr", "1e-4", "--train-iters", "2", "--global-batch-size", "1"]
    with RealServer(name, tmp_path / "server.log", "--max-model-len", "1024") as server:
        status, output = train(name, server.url, tmp_path, *flags)
    assert status == 0, output
    assert min(metrics(tmp_path, "grad_norm")) > 0
    assert max(metrics(tmp_path, "rollout_logprob_gap")) < 1e-4
