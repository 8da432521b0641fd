"""The images in a request give a server the pixels that we have."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.types import View
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.rollout.vllm.completions import request_body
from tests.rollout.fake_server import view_of
from tests.rollout.samples import noise


@cache
def load(folder, limits):
    return find_model(folder), load_prompt_builder(folder, limits)


def sent(folder, limits, view):
    """Return our prompt for `view`, and the prompt that a server would build from our request."""
    model, prompts = load(folder, limits)
    ours = prompts.build(view)
    body = request_body(Request(ours, seed=0, row=0), Sampling(n=1, max_tokens=1), model, prompts)
    return ours, prompts.build(view_of(body))


@pytest.mark.parametrize(
    ("family", "limits"),
    [
        ("qwen3_vl", ImageLimits()),
        ("qwen3_vl", ImageLimits(max_pixels=1100, min_pixels=1000)),
        ("smolvlm", ImageLimits()),
        ("smolvlm", ImageLimits(max_pixels=1024, splitting=False)),
    ],
)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(width=st.integers(3, 500), height=st.integers(3, 500))
@example(width=590, height=3)
def test_the_sent_image_gives_the_very_same_pixels(tiny_model, family, limits, width, height):
    ours, theirs = sent(tiny_model(family), limits, View(" a<image>\n", (noise(width, height),)))
    assert torch.equal(theirs.token_ids, ours.token_ids)
    assert torch.equal(theirs.pixels["pixel_values"], ours.pixels["pixel_values"])


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_images_travel_small_and_bare(tiny_model, family):
    large, small = noise(900, 900), noise(20, 30)
    small.info["transparency"] = (0, 0, 0)
    _, theirs = sent(tiny_model(family), ImageLimits(), View("<image><image>", (large, small)))
    assert [image.size for image in theirs.view.images] == [(64, 64), (20, 30)]
    assert "transparency" not in theirs.view.images[1].info


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_server_is_sent_the_limit_of_a_scaled_prompt(tiny_model, family):
    model, plain = load(tiny_model(family), ImageLimits())
    view = View("<image><image>", (noise(300, 200), noise(50, 40)))
    prompts = load_prompt_builder(model.folder)
    prompts.scale_to(plain.length(view) - 10)
    ours = prompts.build(view)
    body = request_body(Request(ours, 0, 0), Sampling(1, 1), model, prompts)
    theirs = plain.processor(
        text=[plain._render(view)],
        images=[list(view_of(body).images)],
        return_tensors="pt",
        **body["mm_processor_kwargs"],
    )
    assert len(ours.token_ids) < plain.length(view)
    assert torch.equal(theirs["pixel_values"], ours.pixels["pixel_values"])
