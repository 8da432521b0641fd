"""Chats in other shapes: a prompt with its completion, repeated roles, and a chat printed into a cell."""

import csv
import json

import numpy as np
import pytest

from megatron_opdv.data.readers import open_rows
from megatron_opdv.errors import RowError

pytestmark = pytest.mark.fast

NONE = {"problem": None, "answer": None}
QUESTION = {"role": "user", "content": "What's on the sign?"}
REPLY = {"role": "assistant", "content": "STOP"}


def write_table(path, column, cell):
    """Write a CSV file of one row, with an image and `cell` under `column`. Returns `path`."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["image", column], ["a.png", cell]])
    return path


@pytest.mark.parametrize("prompt", [[QUESTION], QUESTION["content"]])
@pytest.mark.parametrize(
    "completion", [" STOP", [REPLY], str([REPLY]), [REPLY | {"content": [{"type": "text", "text": "STOP"}]}]]
)
def test_a_completion_is_the_answer(data, prompt, completion):
    row = open_rows(data(NONE | {"prompt": prompt, "completion": completion}))[0]
    assert (row.problem, row.answers) == ("<image>\nWhat's on the sign?", ("STOP",))


def test_an_answer_wins_over_a_completion_and_a_dialogue_is_no_completion(data):
    rows = open_rows(data({"completion": "other"}, {"answer": None, "completion": [QUESTION, REPLY]}))
    assert rows[0].answer == "A"
    with pytest.raises(RowError, match="one message of the assistant"):
        rows[1]


def test_messages_that_follow_each_other_in_one_role_are_one_turn(data, tmp_path):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    system = [{"role": "system", "content": "Read."}, {"role": "developer", "content": "Be brief."}]
    row = open_rows(data(NONE | {"images": None, "messages": [*system, QUESTION, image, REPLY]}))[0]
    assert row.view().turns == (("system", "Read.\nBe brief."), ("user", "What's on the sign?\n<image>"))
    assert (row.images, row.answer) == ((tmp_path / "a.png",), "STOP")


@pytest.mark.parametrize("column", ["messages", "problem", "dialogue"])
@pytest.mark.parametrize("printed", [str, json.dumps, lambda chat: str(tuple(chat))])
def test_a_chat_in_a_cell_never_becomes_the_prompt(tmp_path, column, printed):
    path = write_table(tmp_path / "a.csv", column, printed([QUESTION, REPLY]))
    row = open_rows(path, column=["problem=dialogue"] if column == "dialogue" else None)[0]
    assert (row.problem, row.answer) == ("<image>\nWhat's on the sign?", "STOP")


def test_a_chat_as_numpy_prints_it_is_refused(tmp_path):
    rows = open_rows(write_table(tmp_path / "a.csv", "messages", np.array([QUESTION, REPLY])))
    with pytest.raises(RowError, match=r"line 2: the chat .* write it with `json\.dumps`"):
        rows[0]


def test_a_question_that_starts_with_data_stays_text(data):
    problem = "[{'value': 1}, {'value': 2}] <image> Which is drawn?"
    assert open_rows(data({"problem": problem}))[0].problem == problem
