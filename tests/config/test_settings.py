"""`Settings(...)` and Python keywords have the defaults and checks of the command line."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_opdv.config.parser import parse_settings, read_keywords
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError

REQUIRED = {"hf_model": "m", "data_path": Path("d.jsonl"), "save": Path("s")}
REQUIRED_WORDS = ["--hf-model=m", "--data-path=d.jsonl", "--save=s"]


def from_keywords(**flags):
    return Settings(**read_keywords(flags))


@pytest.mark.fast
@pytest.mark.parametrize("build", [Settings, from_keywords])
@pytest.mark.parametrize(
    ("flags", "line", "expected"),
    [
        ({}, "", {"lr": 2e-6, "keep_checkpoints": 2}),
        ({"lora_rank": 8, "bf16": False, "load": None}, "--lora-rank 8", {"lr": pytest.approx(2e-5)}),
        ({"method": "grpo", "save_interval": 3}, "--method grpo --save-interval 3", {"keep_checkpoints": 0}),
        ({"method": "seq-kd", "lr": 1}, "--method seq-kd --lr 1", {"rollouts_per_prompt": 1}),
        ({"rollout_url": ["a:1", "b:2"], "bf16": True}, "--rollout-url a:1 b:2 --bf16", {}),
        ({"system_prompt": "--x", "seed": 0}, "--system-prompt=--x --seed 0", {"seed": 0}),
    ],
)
def test_keywords_mean_what_the_command_line_means(build, flags, line, expected):
    settings = build(**REQUIRED, **flags)
    assert settings.as_json() == parse_settings([*REQUIRED_WORDS, *line.split()]).as_json()
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.fast
@pytest.mark.parametrize("build", [Settings, from_keywords])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"jsd_alfa": 1}, "--jsd-alfa is not a flag. Did you mean --jsd-alpha"),
        ({"save": None}, "--save must be given"),
        ({"train_iters": 2.5}, "--train-iters"),
        ({"train_iters": True}, "--train-iters"),
        ({"lr": float("nan")}, "--lr must be 0 or more"),
        ({"bf16": "no"}, "--bf16 .*True or False"),
        ({"method": "opdv"}, "--method opdv is unknown"),
        ({"on_worse": "go"}, "--on-worse"),
        ({"lr_decay_style": "steps"}, "--lr-decay-style"),
        ({"lora_alpha": 8}, "--lora-alpha has no effect without --lora-rank"),
        ({"method": "sft", "temperature": 0.5}, "--temperature has no effect with --method sft"),
        ({"sequence_parallel": True}, "--sequence-parallel has no effect"),
    ],
)
def test_mistakes_are_refused(build, flags, message):
    with pytest.raises(UserError, match=message):
        build(**REQUIRED | flags)


@pytest.mark.fast
def test_false_turns_off_a_switch_of_a_config_file(tmp_path):
    config = tmp_path / "recipe.yaml"
    config.write_text("bf16: true\ntrain-iters: 7\n")
    assert from_keywords(**REQUIRED, config=config).layout.bf16
    settings = from_keywords(**REQUIRED, config=config, bf16=False)
    assert not settings.layout.bf16
    assert settings.train_iters == 7


@pytest.mark.fast
def test_a_derived_value_does_not_count_as_given():
    settings = replace(Settings(**REQUIRED, epochs=2), train_iters=9)
    assert settings.train_iters == 9
    assert "train_iters" not in settings.given


def test_a_mistake_is_found_before_torch_loads():
    code = """
import sys
from megatron_opdv import UserError
from megatron_opdv.config.settings import Settings
try:
    Settings.without_run(method="grpo", negative_view="blur")
except UserError:
    sys.exit("torch" in sys.modules)
sys.exit(3)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
