"""The text of a question: the default one, the user's own, and the rule against giving the answer away.

A row is one training example, and its `problem` is the question with an `<image>` placeholder. A `Draft` is
one photo with its regions: the places that are asked about, each normally marked by a red box on its own copy
of the photo. A `Remark` in `left_out` tells the user why something gave no row.
"""

import re
from collections.abc import Sequence

from megatron_opdv.data.types import IMAGE_MARK
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.drafts import Draft, Region
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.scoring.answers import exact_match
from megatron_opdv.scoring.options import list_options
from megatron_opdv.scoring.text import normalize

ANSWER_BRIEFLY = " Answer with a word or a short phrase."
DEFAULT_QUESTION = "What is inside the red box?" + ANSWER_BRIEFLY
GIVES_AWAY = "questions that give their answer away"
SEVERAL_ANSWERS = "photos whose boxes have different answers, which no red box tells apart"
RED_BOX = re.compile(r"\b(?:the )?red (?:box|rectangle|frame)\b", re.IGNORECASE)
# Any of the usual names for a mark on an image. "The box" alone may be a thing in the photo.
DRAWN_BOX = re.compile(
    r"""
      \b red [\s-]+ (?: box(?:es|ed)? | rectangles? | frames? | squares? | outlines? | borders? ) \b
    | \b bounding [\s-]* box(?:es)? \b
    | \b (?: boxed | framed | outlined | marked | highlighted ) \s+ (?: in\s+red | region | area ) \b
    | 红色?的?(?:方|矩形|边)?框
    """,
    re.VERBOSE | re.IGNORECASE,
)

# <image>, <image 2>, <|vision_start|>
_PLACEHOLDER = re.compile(r"<[\w|-]+( \d+)?>")
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s")
# "a king or a queen", "cat, dog, cow"
_OFFERS_CHOICES = re.compile(r"\bor\b|\w, \w[^,]*, \w")


def problem_of(question: str) -> str:
    """Return a question as a row's `problem`, which has one image placeholder.

    Raises:
        UserError: If the question is empty, or has any further placeholder.
    """
    is_empty = not question.replace(IMAGE_MARK, "").strip()
    if is_empty or _PLACEHOLDER.search(question.replace(IMAGE_MARK, "", 1)):
        raise UserError(f"--question must be some text, with no placeholder but one {IMAGE_MARK}")
    return question if IMAGE_MARK in question else f"{IMAGE_MARK}\n{question}"


def gives_away(problem: str, answer: str) -> bool:
    """Whether the question holds the answer, other than as one of several choices."""
    if list_options(problem):
        return False
    text = problem
    for boilerplate in (IMAGE_MARK, DEFAULT_QUESTION, ANSWER_BRIEFLY):
        text = text.replace(boilerplate, "")
    text = RED_BOX.sub("", normalize(text))

    # The answer must be no part of a word or a number. Letter case tells the answer "A" from the article.
    flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG
    whole_answer = re.compile(rf"(?<!\w)(?<!\d[.,]){re.escape(normalize(answer))}(?!\w|[.,]\d)", flags)
    for sentence in _SENTENCE_BREAK.split(text):
        if whole_answer.search(sentence) and not _OFFERS_CHOICES.search(sentence):
            return True
    return False


def ask_fixed(regions: Sequence[Region], problem: str) -> None:
    """Add a row with the question `problem` to each region. Its answer is the region's label, if any.

    This is used when no model writes the answers. A region whose label the question gives away gets a remark
    instead of a row.
    """
    for region in regions:
        if not region.label:
            region.rows.append({"problem": problem})
        elif gives_away(problem, region.label):
            region.left_out.append(Remark(GIVES_AWAY, f"{region.where}: {region.label!r}"))
        else:
            region.rows.append({"problem": problem, "answer": region.label})


def drop_conflicting_rows(draft: Draft) -> None:
    """Drop all of a photo's rows, and add a remark to `draft`, if their answers differ.

    Call it only under --no-red-box. Then all of a photo's rows have the same unmarked image and the same
    question, so no model could learn two answers. Rows without an answer conflict with none.
    """
    rows = [row for region in draft.regions for row in region.rows]
    answers = [str(row["answer"]) for row in rows if "answer" in row]
    others = [answer for answer in answers if not exact_match(answer, answers[0])]
    if not others:
        return
    # A draft without a photo has no regions, and so has returned above.
    assert draft.photo
    draft.left_out.append(Remark(SEVERAL_ANSWERS, f"{draft.photo.where}: {answers[0]!r} and {others[0]!r}"))
    for region in draft.regions:
        region.rows.clear()
