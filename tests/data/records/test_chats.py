"""Chats reach the model as it is served: turn by turn, through its own template."""

import pytest
from transformers import AutoProcessor

from megatron_opdv.config.topics import ChatOptions
from megatron_opdv.data import views
from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.types import Turn, View
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.migrations.rows import FIRST_RELEASE
from megatron_opdv.models.hub import load_prompt_builder
from megatron_opdv.scoring.answers import solves
from tests.data.samples import noise

pytestmark = pytest.mark.fast

TURNS = [("system", "Be brief."), ("user", "<image>\nWhat?"), ("assistant", "A sign."), ("user", "Why?")]
MESSAGES = [{"role": role, "content": text} for role, text in [*TURNS, ("assistant", "7")]]
SHAREGPT = [
    {"from": {"user": "human"}.get(each["role"], "gpt"), "value": each["content"]} for each in MESSAGES[1:]
]
NONE = {"problem": None, "answer": None}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": MESSAGES, "system": "The chat's own wins."},
        {"conversations": SHAREGPT, "system": "Be brief."},
        {"conversations": [SHAREGPT[0] | {"value": "What?"}, *SHAREGPT[1:]], "system": "Be brief."},
        {
            "instruction": "Why?",
            "input": "",
            "output": 7,
            "system": "Be brief.",
            "history": [["<image>\nWhat?", "A sign."]],
        },
    ],
    ids=["openai", "llama-factory", "no mark", "alpaca"],
)
def test_every_spelling_gives_the_same_turns(fields, data):
    row = open_rows(data(NONE | fields))[0]
    assert [*row.view().turns] == TURNS and row.problem == "Why?" and row.answer == "7"


def test_the_prompt_is_what_transformers_makes_of_the_chat(data, tiny_model, family):
    folder, row = tiny_model(family), open_rows(data(NONE | {"messages": MESSAGES}))[0]
    served = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]
    served[1]["content"] = [{"type": "image", "image": noise(120, 80)}, {"type": "text", "text": "\nWhat?"}]
    for thinking in {
        False,
        family != "smolvlm" and "thinking" in AutoProcessor.from_pretrained(folder).chat_template,
    }:
        wanted = AutoProcessor.from_pretrained(folder).apply_chat_template(
            served, add_generation_prompt=True, tokenize=True, return_dict=True, enable_thinking=thinking
        )["input_ids"][0]
        prompts = load_prompt_builder(folder, chat=ChatOptions("The row's own wins.", thinking))
        assert prompts.build(views.original_view(views.Sample(row))).token_ids.tolist() == [*wanted]
        assert RowCheck("zoom", prompts=prompts)(row).length == len(wanted)
        assert prompts.fingerprint == load_prompt_builder(folder).fingerprint


def test_the_flag_is_a_system_turn_for_rows_that_have_none(tiny_model):
    plain, flagged = (
        load_prompt_builder(tiny_model("smolvlm"), chat=ChatOptions(text)) for text in ("", "Be brief.")
    )
    own = plain.build(View("Why?", context=(Turn("system", "Be brief."),)))
    assert flagged.build(View("Why?")).token_ids.tolist() == own.token_ids.tolist()
    for options, cause in (ChatOptions("<image>"), "image's mark"), (ChatOptions("", True), "no such switch"):
        with pytest.raises(UserError, match=cause):
            load_prompt_builder(tiny_model("smolvlm"), chat=options)


def test_thinking_that_is_cut_short_is_no_answer(data, tiny_model):
    prompts, row = (
        load_prompt_builder(tiny_model("qwen3_5"), chat=ChatOptions("", True)),
        open_rows(data({"answer": 7}))[0],
    )
    verdicts = [solves(prompts.decode(prompts.encode(text)), row) for text in ("It may be 7", "8?</think>7")]
    assert verdicts == [False, True]


@pytest.mark.parametrize("positive", ["zoom", "repeat", "original", "plug-in"])
@pytest.mark.parametrize("negative", ["mask", "none", "plug-in"])
def test_both_teachers_see_the_whole_chat(data, monkeypatch, positive, negative):
    monkeypatch.setitem(
        views.POSITIVE_VIEWS, "plug-in", lambda sample: View(sample.row.problem, sample.images)
    )
    monkeypatch.setitem(views.NEGATIVE_VIEWS, "plug-in", lambda view, _: View(view.text, view.images))
    boxes = [[10, 20, 50, 50], [0, 0, 9, 8]]
    sample = views.Sample(open_rows(data(NONE | {"messages": MESSAGES, "bbox": boxes}))[0])
    first = views.positive_view(positive, sample)
    for view in first, views.negative_view(negative, sample, first, 0, 1):
        marks = "<image>" * len(view.images)
        assert [*view.turns] == [(role, text.replace("<image>", marks)) for role, text in TURNS]


def test_a_run_of_the_first_release_keeps_its_prompts_and_its_bad_rows(data):
    bare = [MESSAGES[0], {"role": "user", "content": "Why?"}]
    path = data(
        NONE | {"messages": bare},
        {"system": "Ignored.", "answer": None, "answers": ["a", "b"]},
        NONE | {"messages": MESSAGES},
        {"answer": ["a", "b"]},
        {"bbox": [[1, 2, 9, 9]] * 2},
    )
    rows = open_rows(path, dialect=FIRST_RELEASE)
    assert [(row.problem, row.context, row.answer) for row in (rows[0], rows[1])] == [
        ("<image>\nBe brief.\n\nWhy?", (), None),
        ("<image>\nWhy?", (), None),
    ]
    for index in (2, 3, 4):
        with pytest.raises(RowError, match="one turn, one box and one answer"):
            rows[index]
    assert all(open_rows(path))
