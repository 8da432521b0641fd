"""An exported adapter is shown images as it was in training."""

import json
import re
import shlex

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from megatron_opdv.checkpoint.export import export
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data.types import View
from megatron_opdv.models.hub import load_prompt_builder
from tests.processes import Forked


@pytest.mark.parametrize(("family", "pixels"), [("qwen3_vl", 1024), ("smolvlm", 256)])
def test_the_cards_code_and_command_give_the_prompt_of_training(flags, tiny_model, tmp_path, family, pixels):
    source = tiny_model(family)
    more = "--hf-model", source, "--method=sft", "--lora-rank=2", "--train-iters=1", f"--max-pixels={pixels}"
    command = flags(tmp_path / "run", *more)
    Forked("train", *command).ends()
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    image = Image.radial_gradient("L").resize((90, 70)).convert("RGB")
    builder = load_prompt_builder(source, parse_settings(command).image_limits)
    trained = builder.build(View("<image>?", (image,)))

    def gives_trainings_prompt(processor):
        text = processor.apply_chat_template(builder.messages(trained.view), add_generation_prompt=True)
        inputs = processor(text=[text], images=[[image]], return_tensors="pt")
        return torch.equal(inputs["input_ids"][0], trained.token_ids)

    card = (tmp_path / "adapter/README.md").read_text()
    code, serve = re.findall(r"```\w+\n(.*?)```", card, re.DOTALL)
    names = {"ADAPTER": str(tmp_path / "adapter")}
    exec(code, names)
    assert any(".lora_A." in name for name, _ in names["model"].named_parameters())
    assert gives_trainings_prompt(names["ask"].processor)
    # vLLM builds the base model's processor with these arguments.
    words = shlex.split(serve)
    kwargs = json.loads(words[words.index("--mm-processor-kwargs") + 1])
    assert gives_trainings_prompt(AutoProcessor.from_pretrained(words[2], **kwargs))
    assert not gives_trainings_prompt(AutoProcessor.from_pretrained(words[2]))
