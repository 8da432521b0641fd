"""Each field of an answer that is a JSON object, scored on its own."""

import pytest

from megatron_opdv.run.reader import MAX_FIELDS, field_accuracies
from megatron_opdv.scoring.structured import grade_fields

pytestmark = pytest.mark.fast

RECEIPT = '{"total": 12.50, "paid": true, "shop": {"city": "Oslo", "zip": null}, "items": ["a", "b"]}'
FIELDS = ["total", "paid", "shop.city", "shop.zip", "items"]


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (RECEIPT, FIELDS),
        (f"Here it is:\n```json\n{RECEIPT}\n```", FIELDS),
        ('{"items": ["a", "b"], "total": 12.5, "tip": 1}', ["total", "items"]),
        ('{"total": "12.50", "paid": 1, "shop": {"city": "Oslo"}, "items": ["b", "a"]}', ["shop.city"]),
        ('{"shop": "Oslo", "shop.city": "Oslo", "paid": true}', ["paid"]),
        ('{"total": 12.50, "paid": tr', []),
        ('{"total": 1, "total": 12.50}', []),
        (f"[{RECEIPT}]", []),
        (f"It is not {RECEIPT}", []),
        (f"<think>{RECEIPT}", []),
        ("", []),
    ],
)
def test_each_field_has_its_own_verdict(response, right):
    assert list(grade_fields(response, [RECEIPT]).items()) == [(name, name in right) for name in FIELDS]


@pytest.mark.parametrize("answers", [[], ["12.50"], ['[{"a": 1}]'], ["{}"], ["{broken"]])
def test_only_an_object_has_fields(answers):
    assert grade_fields('{"a": 1}', answers) == {}


def test_any_accepted_answer_gives_a_value_and_the_first_object_the_names():
    answers = ["none", "{'a': 1, 'b': 2, 'c': 3}", '{"a": 5, "b": 6, "d": 7}']
    assert grade_fields('{"a": 1, "b": 6, "d": 7}', answers) == {"a": True, "b": True, "c": False}


def test_awkward_keys():
    assert grade_fields('{"a": {"b": 2}}', ['{"a.b": 1, "a": {"b": 2}}']) == {"a.b": False}
    assert grade_fields('{"\\ud800": {}}', ['{"\\ud800": {}}']) == {"?": True}


def test_a_field_counts_in_the_rows_that_have_it_and_only_the_commonest_get_a_metric():
    rare = {"fields": {f"rare {number}": True for number in range(100)}}
    records = [rare, {"fields": {"a": True}}, {"fields": {"a": False}}, {"correct": True}, {"fields": 3}]
    shares = field_accuracies(records, "x/")
    assert shares["x/a"] == 0.5 and len(shares) == MAX_FIELDS
