"""The options of `opdv eval` and `opdv diagnose`, built from Python."""

import json

import pytest

from megatron_opdv.checkpoint.folders import TRACKER
from megatron_opdv.cli import diagnose, evaluate
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.options import DiagnoseOptions, EvalOptions
from megatron_opdv.storage import RUN_FOLDER

pytestmark = pytest.mark.fast


def test_python_and_the_command_line_have_the_same_defaults():
    assert evaluate.parse(["--hf-model", "m"]) == EvalOptions(hf_model=["m"])
    parsed = diagnose.parse(["--hf-model", "m", "--data-path", "d", "--seed", "0"])
    assert parsed == DiagnoseOptions(hf_model="m", data_path=["d"], seed=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limit": 0}, "--limit must be above 0"),
        ({"max_response_length": 0}, "--max-response-length must be above 0"),
        ({"box_padding": -1}, "--box-padding must be 0 or more"),
        ({"on_bad_row": "ignore"}, "--on-bad-row must be one of"),
        ({"prompts": "mine"}, "--prompts must be one of"),
        ({"split": "95,5"}, "--split needs --data-path"),
        ({"hf_model": ["m", "m"]}, "names a model twice"),
    ],
)
def test_mistakes_are_refused_when_the_options_are_built(fields, message):
    with pytest.raises(UserError, match=message):
        EvalOptions(**{"hf_model": ["m"], **fields})


def test_a_flag_is_as_given_else_as_the_run_was_trained_else_the_default(tmp_path):
    settings = {"box_padding": 0.5, "box_format": "xywh", "max_pixels": 4096, "system_prompt": "Be brief."}
    (tmp_path / TRACKER).write_text("1")
    (tmp_path / "config.json").write_text(
        json.dumps(RUN_FOLDER.stamp({"settings": settings, "identity": {}}))
    )

    options = EvalOptions(hf_model=["base", str(tmp_path)], box_padding=0)
    assert options.setting("box_padding") == 0
    assert options.setting("box_format") == "xywh"
    assert options.setting("on_bad_row") == "error"
    limits, chat = options.prompt_options("base")
    assert (limits.max_pixels, chat.system_prompt) == (4096, "Be brief.")
