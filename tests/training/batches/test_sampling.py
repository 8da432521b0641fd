"""What a step draws, and how often it encodes an image."""

import json

import pytest
import torch

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, positive_view
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs
from tests.processes import Forked, lines

COUNTER = """
import os
from megatron_opdv.training.vision import Vision
encode = Vision._encode
def counted(self, model, uploaded, prompts):
    if os.environ.get("RANK", "0") == "0":
        print(*["encoded"] * len(prompts), flush=True)
    return encode(self, model, uploaded, prompts)
Vision._encode = counted
"""


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_with_no_cache_each_view_is_encoded_once_a_step(flags, tmp_path, ranks):
    (tmp_path / "count.py").write_text(COUNTER)
    more = "--feature-cache-mb=0", "--train-iters=2", f"--context-parallel-size={ranks}"
    said = Forked(*flags(tmp_path / "run", *more, "--plugin", tmp_path / "count.py"), ranks=ranks).ends()
    assert said.split().count("encoded") == 2 * 2 * 3  # steps, prompts and views


def test_seq_kd_trains_on_what_the_starting_model_says_of_the_crop(flags, rows, tiny_model, tmp_path):
    more = "--method=seq-kd", "--lr=0.05", "--lr-warmup-iters=0", "--train-iters=3"
    Forked("train", *flags(tmp_path, *more)).ends()
    source = find_model(tiny_model("qwen3_vl", True))
    plain = load_plain_model(source)
    records = lines(tmp_path / "rollouts/step_000003.jsonl")
    assert (
        len(records) == 2 and json.loads((tmp_path / "config.json").read_text())["settings"]["jsd_alpha"] == 0
    )
    for record in records:
        prompt = load_prompt_builder(source.folder).build(
            positive_view("zoom", Sample(open_rows(rows)[record["row"]]))
        )
        with torch.no_grad():
            ids = plain.generate(
                **model_inputs(plain, prompt),
                do_sample=False,
                max_new_tokens=5,
                suppress_tokens=source.banned_ids,
            )
        assert record["response_ids"] == ids[0, len(prompt.token_ids) :].tolist()


@pytest.mark.parametrize(
    "flag", ["--rollout-url=server", "--rollouts-per-prompt=4", "--teacher-hf-model=other"]
)
def test_seq_kd_refuses_what_it_would_ignore(flags, tmp_path, flag):
    with pytest.raises(UserError, match="has no effect with --method seq-kd"):
        parse_settings(flags(tmp_path, "--method=seq-kd", flag))
