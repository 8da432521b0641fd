import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from megatron_opdv.evaluation.diagnosis.verdict import Answers, format_verdict, give_verdict, is_blank

pytestmark = pytest.mark.fast

# Whether a row is right on the full image, and on the crop.
FIXED = (False, True)
BROKEN = (True, False)
RIGHT = (True, True)
WRONG = (False, False)
OPEN = (None, None)  # it has no answer


def answers(outcomes, blank=0, differ=0):
    """Return a row's answers for each pair of (right on the full image, right on the crop).

    The first `blank` rows have a blank crop, and the first `differ` have responses that disagree.
    """
    rows = []
    for index, (full_correct, crop_correct) in enumerate(outcomes):
        row = Answers(
            row=index,
            where=f"d.jsonl, line {index + 1}",
            full="1",
            crop="2",
            full_correct=full_correct,
            crop_correct=crop_correct,
            agree=index >= differ,
            blank=index < blank,
            truncated=False,
        )
        rows.append(row)
    return rows


@pytest.mark.parametrize(
    ("rows", "helps", "words"),
    [
        (answers([FIXED] * 9 + [BROKEN] + [RIGHT] * 20), True, "fixes 9 and breaks 1 of 30"),
        (answers([BROKEN] * 9 + [WRONG] * 21), False, "makes the answers worse"),
        (answers([BROKEN] * 9 + [WRONG] * 21, blank=16), False, "Most crops are blank"),
        (answers([RIGHT] * 30), False, "already right"),
        (answers([WRONG] * 8), None, "Hardly any response matches"),
        (answers([WRONG] * 30 + [RIGHT] * 10), False, "hardly easier"),
        (answers([FIXED] * 4 + [WRONG] * 6), None, "raise --limit"),
        (answers([OPEN] * 64), False, "answers alike"),
        (answers([OPEN] * 263, differ=81), None, "disagree on 31% (26% to 37%) of 263"),  # Newcombe's example
        (answers([OPEN] * 30, differ=30, blank=30), False, "Most crops are blank"),
        (answers([OPEN] * 29 + [RIGHT], differ=9), None, "give the rows an `answer`"),
    ],
)
def test_the_verdict_follows_the_rows(rows, helps, words):
    verdict = give_verdict(rows)
    assert verdict["zooming_helps"] is helps and verdict["anything_to_learn"] is helps
    assert words in format_verdict(verdict)


def test_a_better_crop_teaches_nothing_if_the_teachers_score_alike():
    verdict = give_verdict(answers([FIXED] * 30), has_signal=False)
    assert (verdict["zooming_helps"], verdict["anything_to_learn"]) == (True, False)


def test_chance_is_seldom_called_help():
    rng = random.Random(0)
    trials = [[(rng.random() < 0.5, rng.random() < 0.5) for _ in range(30)] for _ in range(200)]
    assert sum(give_verdict(answers(rows))["zooming_helps"] is True for rows in trials) <= 5


def test_faulty_rows_are_all_stored_and_the_first_few_printed():
    verdict = give_verdict(answers([RIGHT, FIXED, BROKEN, RIGHT, *[WRONG] * 12], blank=1))
    assert verdict["faulty_rows"] == {"blank": [0], "hurts": [2], "both_wrong": list(range(4, 16))}
    text = format_verdict(verdict)
    assert "the crop is blank\n  d.jsonl, line 1\n" in text and text.endswith("line 14\n  and 2 more")


@pytest.mark.parametrize("size", [(120, 54), (2100, 5), (1100, 1100)])
@pytest.mark.parametrize(("paper", "ink"), [(225, "gray"), (20, "white"), (76, "red")])  # red's grey is 76
def test_grainy_paper_is_blank_until_something_is_on_it(size, paper, ink):
    grain = np.random.default_rng(0).normal(paper, 6, (size[1], size[0], 3))
    image = Image.fromarray(grain.clip(0, 255).astype(np.uint8))
    image.putpixel((3, 3), (255 - paper,) * 3)
    assert is_blank(image)
    ImageDraw.Draw(image).line((0, 0, size[0] // 2, size[1] // 2), ink, width=4)
    assert not is_blank(image)
