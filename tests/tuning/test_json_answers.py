"""`opdv tune` on rows that ask for JSON."""

import json
from types import SimpleNamespace

import pytest

from megatron_opdv.data.types import Row
from megatron_opdv.tuning.json_answers import find_template, keeps_to, template_in_question
from tests.processes import Forked, lines

TEXTS = {"total": "text", "date": "text"}


def rows_with(answers, problem="Give the total and the date as JSON."):
    return [
        Row(index=index, where="", problem=problem, answer=answer) for index, answer in enumerate(answers)
    ]


def data_with(held_out_rows):
    held_out = SimpleNamespace(rows=held_out_rows, lengths=range(len(held_out_rows)))
    return SimpleNamespace(held_out=held_out)


@pytest.mark.parametrize(
    ("question", "template"),
    [
        ('Answer in JSON: {"total": "...", "date": "<day, month>"}', TEXTS),
        ('JSON only, as {"total": <number>, "paid": true}.', {"total": "number", "paid": "boolean"}),
        ('As json, like {"total": 0.00, "date": ...}', {"total": "number", "date": "text"}),
        ('Answer in JSON with the keys "total" and "date".', TEXTS),
        ('Write JSON with fields: "total", "date". Use "n/a" if unsure.', TEXTS),
        ('A JSON list of objects with the keys "total" and "date".', None),
        ('JSON: [{"total": "", "date": ""}]', None),
        ('JSON: {"shop": {"name": ""}}', None),
        ('What does {"total": 3} mean?', None),
        ("Give the total and the date as JSON.", None),
    ],
)
def test_a_question_gives_a_template_only_where_that_is_clear(question, template):
    assert template_in_question(question) == template


def test_the_answers_give_the_template_before_the_question_does():
    numeric = '{"total": 1.5, "date": "x"}'
    asked = 'JSON with the keys "total" and "date"'
    expected = {"total": "number", "date": "text"}
    with_a_gap = rows_with([numeric, numeric, '{"total": null, "date": "x"}'], asked)
    assert find_template(with_a_gap, data_with([])) == expected
    assert find_template(rows_with([None], asked), data_with(rows_with([numeric], asked))) == expected
    assert find_template(rows_with([None], asked), data_with(rows_with([numeric], "Another?"))) == TEXTS
    assert find_template(rows_with([numeric, numeric, '{"shop": "x"}'], asked), data_with([])) is None
    assert find_template(rows_with(["7"], asked), data_with([])) is None


def test_json_with_no_clear_keys_is_warned_of(caplog):
    assert find_template(rows_with([None]), data_with([])) is None
    assert "--json-template" in caplog.text


@pytest.mark.parametrize(("good", "keeps"), [(8, True), (6, True), (5, False)])
def test_a_model_that_writes_the_keys_needs_no_template(good, keeps):
    texts = ['```json\n{"date": "x", "total": 1}\n```'] * good + ['{"total_price": "1", "date": "x"}'] * (
        8 - good
    )
    replies = {index: SimpleNamespace(text=text) for index, text in enumerate(texts)}
    assert keeps_to(TEXTS, [], 64, lambda rows, limit: replies) is keeps


def test_tune_has_the_teacher_fill_in_the_keys_of_the_prompt(write_source, tiny_model, tmp_path):
    source = write_source(training=9, problem='<image>JSON with the keys "a" and "b"', answer=None)
    run = tmp_path / "run"
    command = (
        "tune",
        source,
        "--output",
        run,
        "--hf-model",
        tiny_model("qwen3_vl"),
        "--train-iters=3",
        "--global-batch-size=3",
    )
    assert "0 of 8 responses" in Forked(*command, "--exit-interval=1").ends(1)
    Forked(*command).ends()

    settings = json.loads((run / "config.json").read_text())["settings"]
    assert (settings["method"], settings["json_template"]) == ("json-kd", '{"a": "", "b": ""}')
    taught = [record["text"] for record in lines(run / "rollouts/step_000003.jsonl")]
    first_checks = [*run.glob("*/step_000000.jsonl")]  # the held-out rows' and the probe's
    references = [record["reference"] for path in first_checks for record in lines(path)]
    assert len(references) == 3 + 9
    for text in taught + references:
        assert list(json.loads(text)) == ["a", "b"]
