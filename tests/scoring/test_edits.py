from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.scoring.edits import anls, character_errors

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("response", "answers", "similarity", "errors"),
    [
        ("sitting", ["kitten"], 4 / 7, (3, 6)),
        (" COCA\n cola ", ["Coca Cola"], 1, (4, 9)),
        ("CocaCola", ["Pepsi", "Coca Cola", "Coca Cola Company"], 8 / 9, (1, 9)),
        ("12", ["13"], 0.5, (1, 2)),  # DocVQA's script keeps exactly a half
        ("Cola", ["Coca Cola"], 0, (5, 9)),
        ("", ["7"], 0, (1, 1)),
        ("<think>15.80?</think><answer>１5.90</answer>", ["15.90"], 1, (0, 5)),
    ],
)
def test_by_hand(response, answers, similarity, errors):
    assert anls(response, answers) == pytest.approx(similarity)
    assert character_errors(response, answers) == errors


@cache
def distance(a, b):
    """Levenshtein's distance, by its recursive definition."""
    if not a or not b:
        return len(a + b)
    deletion = distance(a[1:], b) + 1
    insertion = distance(a, b[1:]) + 1
    substitution = distance(a[1:], b[1:]) + (a[0] != b[0])
    return min(deletion, insertion, substitution)


@settings(derandomize=True, deadline=None)
@given(
    st.text("abB七", max_size=6), st.lists(st.text("abB七", min_size=1, max_size=6), min_size=1, max_size=3)
)
def test_against_the_definitions(response, answers):
    nearest = min(distance(response.lower(), a.lower()) / max(len(response), len(a)) for a in answers)
    assert anls(response, answers) == pytest.approx(1 - nearest if nearest <= 0.5 else 0)
    edits, length = character_errors(response, answers)
    assert edits / length == min(distance(response, a) / len(a) for a in answers)
