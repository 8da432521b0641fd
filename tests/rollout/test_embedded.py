import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from PIL import Image

from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import View
from megatron_opdv.models.hub import find_model
from megatron_opdv.rollout.embedded import EmbeddedEngine, batches, model_inputs
from megatron_opdv.rollout.protocol import Request, Sampling

PICTURE = View("<image>What is this?", (Image.radial_gradient("L").resize((50, 37)).convert("RGB"),))


def start(folder):
    model = find_model(folder)
    return model, EmbeddedEngine(model), PromptBuilder(folder)


def test_logprobs_are_those_of_a_whole_forward_pass(tiny_model, family):
    model, engine, prompts = start(tiny_model(family))
    engine._end_ids |= set(range(40))  # so that responses end at different lengths
    requests = [Request(prompts.build(view), seed=5, row=0) for view in (PICTURE, View("No image."))]
    groups = engine.generate(requests, Sampling(n=6, max_tokens=9))
    assert {response.truncated for group in groups for response in group} == {True, False}
    for request, group in zip(requests, groups, strict=True):
        for response in group:
            ids = response.token_ids
            whole = replace(request.prompt, token_ids=torch.tensor([*request.prompt.token_ids, *ids[:-1]]))
            logits = engine.model(**model_inputs(engine.model, whole)).logits[0, -len(ids) :]
            expected = logits.log_softmax(-1)[range(len(ids)), ids]
            assert response.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
            assert response.truncated == (ids[-1] not in engine._end_ids)
            assert len(ids) == 9 or not response.truncated
            assert not set(ids) & set(model.banned_ids)
    assert engine.generate(requests[1:], Sampling(n=6, max_tokens=9)) == groups[1:]


def test_draws_follow_the_softmax_without_placeholders(tiny_model):
    model, engine, prompts = start(tiny_model("qwen3_vl"))
    prompt = prompts.build(PICTURE)
    chances = engine.model(**model_inputs(engine.model, prompt)).logits[0, -1].softmax(-1)
    chances[list(model.banned_ids)] = 0
    chances /= chances.sum()
    (group,) = engine.generate([Request(prompt, seed=1, row=0)], Sampling(n=20_000, max_tokens=1))
    counts = Counter(response.token_ids[0] for response in group)
    for token, chance in enumerate(chances.tolist()):
        assert abs(counts[token] - 20_000 * chance) <= 5 * math.sqrt(20_000 * chance)


def test_a_response_does_not_depend_on_what_shares_its_batch(tiny_model, family):
    _, engine, prompts = start(tiny_model(family))
    engine._end_ids |= set(range(40))
    (image,) = PICTURE.images
    views = [PICTURE, View("No image."), View("<image>Who is there?", (image.rotate(20),)), View("Not one..")]
    views += [
        View("What <image>is that?", (image.rotate(90),)),
        View(PICTURE.text, (image.resize((37, 50)),)),
    ]
    requests = [Request(prompts.build(view), seed, row=0) for seed, view in enumerate(views)]
    sampling = Sampling(n=3, max_tokens=7)
    assert [places[:3] for places in batches(requests, sampling)][:2] == [(0, 2, 4), (1, 3)]
    for request, group in zip(requests, engine.generate(requests, sampling), strict=True):
        for together, alone in zip(group, *engine.generate([request], sampling), strict=True):
            assert (together.token_ids, together.truncated) == (alone.token_ids, alone.truncated)
            assert together.logprobs == pytest.approx(alone.logprobs, abs=2e-5)
