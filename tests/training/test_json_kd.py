"""--method json-kd in the trainer."""

import json

import pytest

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from tests.conftest import FURTHER_FAMILIES
from tests.processes import Forked, lines
from tests.training.layouts import PP, TP

TEMPLATE = '--json-template={"a": "", "n": 0}'
JSON_KD = "--method=json-kd", TEMPLATE, "--max-response-length=48", "--train-iters=2"


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl", ()),
        pytest.param("qwen3_vl", (TP, PP), marks=pytest.mark.slow),
        *(pytest.param(family, (), marks=pytest.mark.slow) for family in FURTHER_FAMILIES),
    ],
)
def test_it_is_supervised_training_on_what_the_teacher_fills_in(
    flags, rows, tiny_model, tmp_path, family, layout
):
    model = f"--hf-model={tiny_model(family, True)}"
    Forked(*flags(tmp_path / "kd", model, *JSON_KD, *layout), ranks=4 if layout else 1).ends()
    labelled = lines(rows)
    for step in (1, 2):
        for record in lines(tmp_path / f"kd/rollouts/step_00000{step}.jsonl"):
            assert list(json.loads(record["text"])) == ["a", "n"]
            labelled[record["row"]]["answer"] = record["text"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled))

    sft = "--method=sft", f"--data-path={tmp_path}/rows.jsonl", *JSON_KD[2:]
    Forked("train", *flags(tmp_path / "sft", model, *sft)).ends()
    for distilled, supervised in zip(
        lines(tmp_path / "kd/metrics.jsonl"), lines(tmp_path / "sft/metrics.jsonl"), strict=True
    ):
        assert distilled["loss"] == pytest.approx(supervised["loss"], rel=1e-5)
        assert distilled["grad_norm"] == pytest.approx(supervised["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--method=json-kd"], "--json-template must be"),
        ([TEMPLATE], "--json-template has no effect with --method opd-v"),
        ([*JSON_KD, "--teacher-temperature=0.5"], "no effect with --method json-kd"),
        ([*JSON_KD, "--rollout-url=server"], "no effect with --method json-kd"),
    ],
)
def test_it_refuses_what_it_lacks_or_would_ignore(flags, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        parse_settings(flags(tmp_path, *more))


def test_a_limit_too_short_for_the_template_is_refused(flags, tmp_path):
    output = Forked("train", *flags(tmp_path, *JSON_KD, "--max-response-length=12")).ends(2)
    assert "Raise --max-response-length from 12" in output
