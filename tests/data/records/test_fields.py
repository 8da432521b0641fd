"""A record's columns, in their many names and shapes, as a Row."""

import base64
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_opdv.data.boxes import BOX_FORMATS
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.records.columns import KNOWN_NAMES
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError
from megatron_opdv.scoring.answers import solves
from tests.data.samples import encoded, noise, seeded, write_jsonl

pytestmark = pytest.mark.fast

CLEAN = {"images": ["img/7.png"], "problem": "<image>\nWhy?", "bbox": [20, 10, 60, 40], "answer": "7"}
USER = {"role": "user", "content": "<image>\nWhy?"}
REPLY = {"role": "assistant", "content": "7"}
PARTS = [{"type": "image", "image": "img/7.png"}, {"type": "text", "text": "\nWhy?"}]
OPENAI = [{"type": "image_url", "image_url": {"url": "img/7.png"}}, PARTS[1]]


@pytest.fixture
def read(tmp_path):
    """A function that writes CLEAN with these changes to a file, and returns it as a Row."""
    (tmp_path / "img").mkdir()
    noise(200, 50).save(tmp_path / "img/7.png")

    def read(changes, box_format="xyxy"):
        path = write_jsonl(tmp_path / "a.jsonl", [CLEAN | changes])
        return open_rows(path, box_format)[0]

    return read


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"images": "img/7.png"},
        {"images": ["img\\7.png"]},
        {"images": [".\\img\\7.png "]},
        {"images": "['img/7.png']"},
        {"images": '["img\\\\7.png"]'},
        {"images": None, " Image Path": "img/7.png"},
        {"images": [{"bytes": None, "path": "img/7.png"}]},
        {"problem": "Why?"},
        {"problem": None, "QUESTION": "Why?"},
        {"bbox": ["20", "10.0", "6e1", "40"]},
        {"bbox": "(20, 10, 60, 40)"},
        {"bbox": "[20. 10. 60. 40.]"},
        {"bbox": "20,0;10,0;60,0;40,0"},
        {"bbox": [[20, 10, 60, 40]]},
        {"bbox": [[20, 10], [60, 40]]},
        {"bbox": {"x": 20, "y": 10, "w": 40, "h": 30}},
        {"bbox": None, "xmin": 20, "ymin": 10, "xmax": 60, "ymax": 40, "width": 200, "height": 50},
        {"bbox": None, "x": 20, "y": 10, "width": 40, "height": 30},
        {"answer": 7},
        {"answer": ["7"]},
        {"answer": math.nan, "reward_model": {"ground_truth": "7"}},
        {"id": 4, "notes": {"any": ["thing"]}, "teacher_images": [], "negative_images": ""},
        {"problem": None, "prompt": [USER]},
        {"problem": None, "answer": None, "messages": [USER, REPLY]},
        {"problem": None, "messages": '[{"role": "user", "content": "Why?"}]'},
        {"problem": None, "images": None, "messages": [USER | {"content": PARTS}]},
        {"problem": None, "images": None, "messages": [USER | {"content": OPENAI}]},
        {"problem": None, "messages": [USER | {"content": [{"type": "image"}, PARTS[1]]}]},
        {
            "problem": None,
            "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "8"}],
        },
    ],
    ids=str,
)
def test_spellings_of_one_row(changes, read, tmp_path):
    where, image = f"{tmp_path}/a.jsonl, line 1", tmp_path / "img/7.png"
    assert read(changes) == Row(0, where, "<image>\nWhy?", (image,), (20, 10, 60, 40), answer="7")


@pytest.mark.parametrize(
    ("box_format", "bbox"),
    [
        ("xywh", [20, 10, 40, 30]),
        ("xyxy-1", [0.1, 0.2, 0.3, 0.8]),
        ("xywh-1", [0.1, 0.2, 0.2, 0.6]),
        ("xyxy-1000", [100, 200, 300, 800]),
        ("xywh-1000", [100, 200, 200, 600]),
    ],
)
def test_box_formats(box_format, bbox, read):
    assert read({"bbox": bbox}, box_format).bbox == pytest.approx((20, 10, 60, 40))


@pytest.mark.parametrize(
    ("box_format", "bbox"), [("xyxy-1", [1, 2, 30, 40]), ("xyxy-1000", [0, 0, 0.5, 0.5])]
)
def test_boxes_in_other_units_than_the_flag_says(box_format, bbox, read):
    with pytest.raises(RowError, match="check --box-format"):
        read({"bbox": bbox}, box_format)


def test_what_is_kept_as_written(read, tmp_path):
    assert read({"problem": " a <image>\t<|im_end|> "}).problem == " a <image>\t<|im_end|> "
    assert [read({"answer": value}).answer for value in (0, False, "", " ")] == ["0", "false", None, None]
    (tmp_path / "b.jsonl").write_text('{"problem": "Price?", "answer": 3.10}')
    assert open_rows(tmp_path / "b.jsonl")[0].answer == "3.10"


@pytest.mark.parametrize(
    "boxes",
    [
        [[20, 10, 60, 40], [1, 2, 33, 44]],
        "[[20, 10, 60, 40], [1, 2, 33, 44]]",
        "(20,10,60,40); (1,2,33,44)",
        [{"x1": 20, "y1": 10, "x2": 60, "y2": 40}, {"x": 1, "y": 2, "w": 32, "h": 42}],
    ],
    ids=str,
)
def test_several_boxes(boxes, read):
    row = read({"bbox": boxes})
    assert row.bbox == (20, 10, 60, 40) and row.boxes == ((20, 10, 60, 40), (1, 2, 33, 44))


@pytest.mark.parametrize(
    "changes",
    [
        {"answer": ["red", "crimson", "red", ""]},
        {"answer": None, "answers": "['red', 'crimson']"},
        {"answer": None, "answers": [{"answer": "red", "id": 1}, {"answer": "crimson"}]},
        {"answer": None, "answers": {"text": ["red", "crimson"], "answer_start": [1, 2]}},
    ],
    ids=str,
)
def test_several_answers_are_each_right(changes, read):
    row = read(changes)
    assert row.answer == "red" and row.answers == ("red", "crimson")
    assert [solves(text, row) for text in ("Red.", "crimson", "blue")] == [True, True, False]


def test_embedded_images_and_file_urls(read, tmp_path):
    data = encoded(noise(5, 5))
    text = base64.b64encode(data).decode()
    assert (
        read({"images": [f"data:image/png;base64,{text}"]}).images == read({"images": text}).images == (data,)
    )
    assert read({"images": (tmp_path / "a b.png").as_uri()}).images == (tmp_path / "a b.png",)


def test_a_bad_box_does_no_harm_beside_ready_crops(read):
    assert read({"bbox": [math.nan] * 4, "teacher_images": "img/7.png"}).bbox is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bbox": [0.1, 0.2, 0.3, 0.8]}, "0-1 units; pass --box-format xyxy-1"),
        ({"bbox": [0, 0, 1, 1]}, "0-1 units"),
        ({"bbox": [1, 2, math.nan, 4]}, "four numbers"),
        ({"bbox": [1, 2, math.inf, 4]}, "four numbers"),
        ({"bbox": [1, 2, 10**400, 4]}, "four numbers"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"bbox": ["1", "2", "1,480", "4"]}, "four numbers"),
        ({"bbox": [[1, 2, 3, 4]] * 65}, "the limit is 64"),
        ({"bbox": [[1, 2, 3, 4]] * 3, "images": list("ab"), "problem": "?"}, "3 boxes, but `images` has 2"),
        ({"bbox": [[1, 2, 3, 4], [5, 6, 7]]}, "four numbers"),
        ({"bbox": None, "x1": 1, "y1": 2, "x2": "", "y2": 4}, "four numbers"),
        ({"images": None, "problem": "Why?"}, "a box but no image"),
        ({"images": None}, "1 <image> mark.*`images` has 0"),
        ({"images": ["a", "b"]}, "1 <image> mark.*`images` has 2"),
        ({"images": ["a"] * 257}, "the limit is 256"),
        ({"images": [7]}, "an image is a path"),
        ({"images": "https://example.com/a.png"}, "is a URL"),
        ({"problem": "Why?", "images": list("abc"), "teacher_images": list("ab")}, "`teacher_images` has 2"),
        ({"problem": ""}, "question is missing or empty"),
        ({"problem": "\ud83d"}, "half of a character"),
        ({"Problem": "How?"}, "`problem` is given twice"),
        ({"answer": [["red"], "crimson"]}, "one text, number or object"),
        ({"answer": [20, 10, 60, 40]}, "if that is one answer, write it as text"),
        ({"problem": None, "messages": [USER, USER | {"role": "system"}]}, "must take turns"),
        ({"problem": None, "messages": [USER | {"content": [{"type": "video"}]}]}, "only text and images"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_bad_rows_name_line_and_cause(changes, cause, read):
    with pytest.raises(RowError, match=f"a.jsonl, line 1: .*{cause}"):
        read(changes)


WORDS = st.sampled_from(
    ["user", "system", "image", "text", "<image>", "img/7.png", "data:,", "[1]", '[{"', "~/"]
)
KEYS = st.sampled_from([*sorted(KNOWN_NAMES), "role", "content", "type", "text", "bytes", "path", "url"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@seeded(400)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from(BOX_FORMATS))
def test_any_values_give_a_sound_row_or_name_the_line(read, changes, box_format):
    try:
        row = read(changes, box_format)
    except RowError as error:
        assert "a.jsonl, line 1: " in str(error)
    else:
        assert row.problem.encode().count(b"<image>") == len(row.images)
        assert row.bbox is None or (len(row.bbox) == 4 and all(map(math.isfinite, row.bbox)))
        assert row.answer is None or row.answer.strip()


@pytest.mark.parametrize(
    "answer", ['{"total": 3.10, "shop": "Café", "id": "7.0"}', '[{"n": 1}, {"n": [2.50]}]']
)
def test_an_object_is_one_answer_with_its_numbers_as_written(tmp_path, answer):
    (tmp_path / "a.jsonl").write_text(f'{{"problem": "As JSON?", "answer": {answer}}}')
    row = open_rows(tmp_path / "a.jsonl")[0]
    assert row.answers == (answer,) and solves(json.dumps(json.loads(answer), sort_keys=True), row)
