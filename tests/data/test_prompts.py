import random
import shutil

import pytest
from PIL import Image

from megatron_opdv.config.topics import ChatOptions, ImageLimits
from megatron_opdv.data.types import View
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import load_prompt_builder


@pytest.mark.parametrize("max_pixels", [None, 600, 1100, 3000])
def test_counted_length_is_the_built_length_and_the_pixel_limit_holds(tiny_model, family, max_pixels):
    prompts = load_prompt_builder(tiny_model(family), ImageLimits(max_pixels))
    draw = random.Random(0)
    for count in (0, 1, 1, 1, 1, 2, 3):
        images = tuple(Image.new("RGB", (draw.randint(30, 150), draw.randint(30, 150))) for _ in range(count))
        view = View("a <image>" * count + " what?", images)
        prompt = prompts.build(view)
        assert prompts.length(view) == len(prompt.token_ids)
        if count and max_pixels:
            frames = 1 if family == "smolvlm" else 2
            assert prompt.pixels["pixel_values"].numel() / 3 / frames <= count * max_pixels


@pytest.mark.parametrize("target", [90, 150, 400])
def test_a_long_prompt_is_scaled_to_fit_and_a_short_one_is_untouched(tiny_model, family, target):
    plain = load_prompt_builder(tiny_model(family))
    scaling = load_prompt_builder(tiny_model(family))
    scaling.scale_to(target)
    smallest = load_prompt_builder(tiny_model(family), ImageLimits(1024 if family == "smolvlm" else 256))
    draw = random.Random(target)
    for count in (0, 1, 1, 2, 3, 4, 6, 9):
        images = tuple(Image.new("RGB", (draw.randint(30, 150), draw.randint(30, 150))) for _ in range(count))
        view = View("<image>" * count + "what?", images)
        whole = plain.build(view).token_ids
        scaled = scaling.build(view).token_ids
        assert scaling.length(view) == len(scaled)
        if len(whole) <= target:
            assert scaled.tolist() == whole.tolist()
        else:
            assert len(scaled) <= max(target, len(smallest.build(view).token_ids))


def test_thinking_is_off_and_text_is_not_trimmed(tiny_model):
    prompts = load_prompt_builder(tiny_model("qwen3_5"))
    text = prompts.tokenizer.decode(prompts.build(View("  why? \n")).token_ids)
    assert "\n  why? \n<|im_end|>" in text
    assert text.endswith("<think></think>")


def test_a_model_that_thinks_is_told_that_its_responses_need_room(tiny_model, tmp_path):
    instruct = tiny_model("qwen3_vl")
    thinking = shutil.copytree(instruct, tmp_path / "model")
    template = thinking / "chat_template.jinja"  # a Thinking model's opens the thought, and has no switch
    template.write_text(template.read_text().replace("assistant\n", "assistant\n<think>\n"))
    switched_on = load_prompt_builder(tiny_model("qwen3_5"), chat=ChatOptions(enable_thinking=True))

    assert "4096 or more, or use its Instruct model" in load_prompt_builder(thinking).thinking_notice(1024)
    assert "remove --enable-thinking" in switched_on.thinking_notice(1024)
    assert switched_on.thinking_notice(4096) is None
    for folder in (instruct, tiny_model("qwen3_5")):
        assert load_prompt_builder(folder).thinking_notice(8) is None


def test_a_placeholder_in_the_text_is_refused(tiny_model):
    with pytest.raises(UserError, match="placeholder"):
        load_prompt_builder(tiny_model("qwen3_vl")).build(View("see <|image_pad|>"))
