import random

import pytest

from megatron_opdv.evaluation.intervals import average, paired, score_interval, show, wilson
from megatron_opdv.evaluation.questions import Question, QuestionSet
from megatron_opdv.evaluation.results import Graded, summarise
from megatron_opdv.evaluation.tables import format_results

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("right", "total", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)],
)
def test_wilson_gives_newcombes_published_examples(right, total, low, high):
    assert wilson(right, total) == pytest.approx((low, high), abs=5e-5)


def test_paired_by_hand():
    # Lost 1 and gained 9 of 100: p = 2 * (1 + 10) / 1024. With half a question more in each cell,
    # the centre is 8 / 102 and the standard error sqrt(11 - 64 / 102) / 102.
    result = paired([True] + [False] * 9 + [True] * 90, [False] + [True] * 99)
    assert (result.difference, result.gained, result.lost, result.p_value) == (0.08, 9, 1, 22 / 1024)
    assert (result.low, result.high) == pytest.approx((0.016546, 0.140317), abs=1e-5)


def test_equal_models_do_not_differ_and_a_large_set_does_not_overflow():
    same = paired([1, 0, 1], [1, 0, 1])
    assert same.p_value == 1 and same.low < 0 < same.high
    assert paired([1] * 3000 + [0] * 3108, [0] * 3000 + [1] * 3108).p_value == pytest.approx(0.171, abs=1e-3)


def test_four_orders_with_one_outcome_count_as_one_question():
    scores = [1.0] * 150 + [0.0] * 50
    assert score_interval(scores, rows=800) == pytest.approx(wilson(150, 200))
    assert score_interval([1.0] * 5, rows=20) == wilson(5, 5)


@pytest.mark.parametrize(
    ("low", "high", "style", "text"),
    [
        (0, 0.161, ".0%", "0% (0% to 16%)"),
        (0, 0.00016, ".0%", "0% (0.00% to 0.02%)"),
        (-0.004, 0.004, "+.2f", "+0.00 (-0.004 to +0.004)"),
        (0, 1e-12, ".3f", "0.000"),
        (None, None, ".3f", "0.000"),
    ],
)
def test_an_interval_gets_the_decimals_that_tell_its_ends_apart(low, high, style, text):
    assert show({"value": 0, "low": low, "high": high}, style) == text


def test_a_large_set_with_no_right_row_and_no_change_still_has_intervals():
    questions = [Question(i, "?", ("A",), {"A": "a"}, i) for i in range(10_000)]
    sets, graded = [QuestionSet("s", "s", "s", questions, "", None)], [Graded({}, {})]
    table = format_results(summarise(sets, {"before": graded, "after": graded}))
    intervals = [line.split("|")[2].strip() for line in table.splitlines() if "interval" in line]
    assert intervals == ["0.00, 0.04", "0.00, 0.04", "-0.02, +0.02"]  # 1.96² / n, and 1.96 / n


def test_intervals_cover_the_truth_95_times_in_100():
    rng, trials = random.Random(0), 600
    covered = {"orders": 0, "paired": 0, "average": 0}
    for _ in range(trials):
        chances = [rng.choice([0.1, 0.95, 0.95]) for _ in range(100)]  # their mean is 2 / 3
        scores = [sum(rng.random() < chance for _ in range(4)) / 4 for chance in chances]
        low, high = score_interval(scores, rows=400)
        covered["orders"] += low <= 2 / 3 <= high
        first = [rng.random() < chance for chance in chances]
        result = paired(first, [was if rng.random() < 0.7 else rng.random() < 0.9 for was in first])
        covered["paired"] += result.low <= 0.3 * (0.9 - 2 / 3) <= result.high
        other = sum(rng.random() < 0.5 for _ in range(200))
        twin = (sum(first) / 100, *wilson(sum(first), 100))
        _, low, high = average([[twin, twin], [(other / 200, *wilson(other, 200))]])
        covered["average"] += low <= (2 / 3 + 2 / 3 + 0.5) / 3 <= high
    assert all(0.925 < count / trials < 0.975 for count in covered.values()), covered
