import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.evaluation import is_correct
from megatron_opdv.scoring.answers import exact_match, same_answer

pytestmark = pytest.mark.fast

ANSWER = '{"shop": "Tea “Two”", "total": 12.50, "lines": [1, 2], "paid": {"card": true}}'
SWAPPED = '{"paid":{"card":true},"lines":[1,2],"total":12.5,"shop":"Tea \\u201cTwo\\u201d"}'


@pytest.mark.parametrize(
    "form",
    [
        "%s",
        "```json\n%s\n```",
        "Here it is in JSON format:\n\n%s\n\nAnything else?",
        "<think>{ or [?</think>%s<|im_end|>",
        "I see [two] lines. <answer>%s</answer>",
    ],
)
def test_order_spacing_and_wrapping_do_not_matter(form):
    assert is_correct(form % SWAPPED, ANSWER)
    assert is_correct(form % SWAPPED, f"```json\n{ANSWER}\n```")
    assert is_correct(form % SWAPPED, json.loads(ANSWER))


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ('{"a": 1, "b": 2', '{"a": 1, "b": 2}'),
        ('"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"a": 1}}', '{"a": 1}'),
        ('{"x": {"a": 1}', '{"a": 1}'),
        ('{"a": {"b": 1}, "c": 2}', '{"a": {"b": 1, "c": 2}}'),
        ('{"a": 2, "b": 1}', '{"a": 1, "b": 2}'),
        ('{"a": 1, "b": null}', '{"a": 1}'),
        ('{"a": 2, "a": 1}', '{"a": 1}'),
        ('{"a": 2} or {"a": 1}', '{"a": 1}'),
        ('It is not {"a": 1}', '{"a": 1}'),
        ('{"a": "1"}', '{"a": 1}'),
        ('{"a": true}', '{"a": 1}'),
        ('{"a": 0.10000000000000000001}', '{"a": 0.1}'),
        ("{'a': 1}", '{"a": 1}'),
        ("a 1", '{"a": 1}'),
        ("[2, 1]", "[1, 2]"),
        ("[[1, 2]]", "[1, 2]"),
        ("[[1], [2, 3]]", "[[1, 2], [3]]"),
        ("[]", "{}"),
        pytest.param("[" * 100_000 + "]" * 100_000, "[]", id="deep"),
        ("[1e99999999999999999999999]", "[1]"),
    ],
)
def test_another_value_or_broken_json_is_wrong(response, answer):
    assert not is_correct(response, answer)


def test_an_answer_in_pythons_quotes_takes_either_kind():
    answer = "{'a': 1.5, 'b': None}"
    assert is_correct("{'b': None, 'a': 1.5}", answer) and is_correct('{"b": null, "a": 1.5}', answer)
    assert not is_correct("{'a': 1.5, 'b': None", answer)


def test_an_option_that_looks_like_json_is_still_an_option():
    assert is_correct("B", "[0, 2]", "Which interval?\nA. [0, 1]\nB. [0, 2]")


def test_bare_answers_and_agreement_go_by_value_too():
    assert exact_match(SWAPPED, ANSWER) and same_answer(SWAPPED, ANSWER, "What?")
    assert not exact_match(ANSWER[:-1], ANSWER) and not exact_match(f"Here: {ANSWER}", ANSWER)
    assert not same_answer('{"a": {"b": 1}, "c": 2}', '{"a": {"b": 1, "c": 2}}', "What?")


TEXTS = st.text('ab {}[]"\\é１', max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
CONTAINERS = st.lists(VALUES, max_size=2) | st.dictionaries(TEXTS, VALUES, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(CONTAINERS, CONTAINERS)
def test_it_agrees_with_comparing_canonical_dumps(value, other):
    answer = json.dumps(value, ensure_ascii=False)
    assert is_correct(json.dumps(value, sort_keys=True, indent=2), answer)
    assert not is_correct(answer[:-1], answer) and not is_correct(answer[1:], answer)
    same = json.dumps(value, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert is_correct(json.dumps(other), answer) == same
