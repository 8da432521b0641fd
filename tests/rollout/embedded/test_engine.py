"""The embedded engine, against transformers' model."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image

from megatron_opdv.bench.meters import peak_bytes
from megatron_opdv.bench.operations import operations_per_layer
from megatron_opdv.data.types import View
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.embedded import engine as embedded
from megatron_opdv.rollout.embedded import scheduler, stages, tokens
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs

IMAGE = Image.radial_gradient("L").resize((50, 37)).convert("RGB")
PICTURE = View("<image>What is this?", (IMAGE,))
VIEWS = [
    PICTURE,
    View("No image."),
    View("Is <image> like <image>?", (IMAGE.rotate(20), IMAGE.resize((20, 60)))),
    View("?"),
    View(PICTURE.text, (IMAGE.resize((37, 50)),)),
]


def start(folder, ends=25, budget=None):
    """Return the model in `folder`, a float32 engine for it, and a request for each of VIEWS.

    The model gets `ends` more end tokens, so that responses end at different lengths.
    """
    source = find_model(folder)
    prompts = load_prompt_builder(folder)
    vars(source)["end_ids"] = (*source.end_ids, *range(ends))
    requests = [Request(prompts.build(view), seed, row=0) for seed, view in enumerate(VIEWS)]
    return source, embedded.load_engine(source, bf16=False, budget=budget), requests


def rows_of_each_pass(engine):
    """Return a list that gains the number of tokens of each later forward pass."""
    rows = []

    def note_rows(_model, inputs, _output):
        rows.append(len(inputs[0]))

    engine.model.register_forward_hook(note_rows)
    return rows


def assert_same(got, wanted):
    """Assert that two results of `generate` have the same tokens, and log-probabilities up to rounding."""
    for got_group, wanted_group in zip(got, wanted, strict=True):
        for response, expected in zip(got_group, wanted_group, strict=True):
            assert response.token_ids == expected.token_ids
            assert response.truncated == expected.truncated
            assert response.logprobs == pytest.approx(expected.logprobs, abs=5e-5)


def test_one_batch_draws_what_whole_passes_of_transformers_would(tiny_model, family):
    source, engine, requests = start(tiny_model(family))
    plain, sampling, rows = load_plain_model(source), Sampling(n=6, max_tokens=14), rows_of_each_pass(engine)
    groups = engine.generate(requests, sampling)
    assert {response.truncated for group in groups for response in group} == {True, False}
    # One pass has each prompt once; then ended responses leave.
    assert rows[0] == sum(len(request.prompt.token_ids) for request in requests) and len(rows) == 14
    for position, count in enumerate(rows[1:], start=1):
        going = sum(len(response.token_ids) > position for group in groups for response in group)
        assert going <= count <= 8 / 7 * going
    for request, group in zip(requests, groups, strict=True):
        generator = torch.Generator().manual_seed(request.seed)
        uniforms = torch.rand(sampling.max_tokens, sampling.n, generator=generator, dtype=torch.float64)
        for response, own_uniforms in zip(group, uniforms.T, strict=True):
            ids = response.token_ids
            whole = replace(request.prompt, token_ids=torch.tensor([*request.prompt.token_ids, *ids[:-1]]))
            logits = plain(**model_inputs(plain, whole)).logits[0, -len(ids) :].double()
            logprobs = logits.log_softmax(-1)[range(len(ids)), ids]
            assert response.logprobs == pytest.approx(logprobs.tolist(), abs=5e-5)
            cumulative = (
                logits.index_fill(1, torch.tensor(source.banned_ids), -torch.inf).softmax(-1).cumsum(-1)
            )
            assert list(ids) == (cumulative <= own_uniforms[: len(ids), None]).sum(-1).tolist()


def test_a_layer_launches_at_most_half_of_what_a_sampler_with_no_fusion_does(tiny_model, family):
    unfused = {"smolvlm": 51, "qwen3_vl": 53, "qwen3_5": 63}  # the same count on a34f5a1
    source, _, requests = start(tiny_model(family), ends=0)
    operations = operations_per_layer(embedded.load_engine(source, bf16=True), requests[0])
    assert 10 < operations <= unfused[family] / 2


def test_a_response_depends_neither_on_its_neighbours_nor_on_the_budget(tiny_model, family, monkeypatch):
    _, engine, requests = start(tiny_model(family), ends=10)
    sampling = Sampling(n=3, max_tokens=20)
    wanted = engine.generate(requests, sampling)
    assert_same(engine.generate(requests[::-2], sampling), wanted[::-2])
    # All fit at first; then responses outgrow their capacity, and some groups must start again later.
    monkeypatch.setattr(scheduler, "FIRST_CAPACITY", 1)
    monkeypatch.setattr(stages, "PREFILL_TOKENS", 1)
    monkeypatch.setattr(tokens, "LOGIT_ROWS", 4)
    engine._budget = sum(engine._size.group(len(each.prompt.token_ids), 3, 2) for each in requests)
    engine._check_interval, rows = 8, rows_of_each_pass(engine)  # as on a GPU
    assert_same(engine.generate(requests, sampling), wanted)
    assert rows.count(len(requests[-1].prompt.token_ids)) > 1


def test_memory_is_flat_beyond_the_budget_and_a_prompt_is_held_once(tiny_model):
    _, engine, requests = start(tiny_model("qwen3_vl"), ends=0)
    prompt = replace(requests[1].prompt, token_ids=torch.arange(2100) % 200)
    group = engine._size.group(2100, 8, 3)
    engine._budget = 3 * group

    def peak(count, n=8):
        return peak_bytes(
            lambda: engine.generate([Request(prompt, 0, 0)] * count, Sampling(n, 3)), torch.device("cpu")
        )

    one, three, nine = peak(1), peak(3), peak(9)
    assert three - one == pytest.approx(2 * group, rel=0.1) and nine < 1.02 * three
    assert peak(1, n=32) < one + 0.2 * group


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 1), (1.5, 0.4)])
def test_draws_follow_the_softmax_without_placeholders(tiny_model, temperature, top_p):
    from transformers import TopPLogitsWarper

    source, engine, (request, *_) = start(tiny_model("qwen3_vl"))
    plain = load_plain_model(source)
    logits = plain(**model_inputs(plain, request.prompt)).logits[:, -1]
    scores = logits.index_fill(1, torch.tensor(source.banned_ids), -torch.inf) / temperature
    chances = TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1)
    (group,) = engine.generate([request], Sampling(20_000, 1, temperature, top_p))
    counts = Counter(response.token_ids[0] for response in group)
    for token, chance in enumerate(chances.tolist()):
        assert abs(counts[token] - 20_000 * chance) <= 5 * math.sqrt(20_000 * chance)
    # What the trainer compares with is the model's own distribution.
    assert group[0].logprobs[0] == pytest.approx(
        logits.log_softmax(-1)[0, group[0].token_ids[0]].item(), abs=2e-5
    )
