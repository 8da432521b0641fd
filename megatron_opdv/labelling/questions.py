"""The text of a question: the plain one, the user's own, and the rule against giving the answer away."""

import re
from collections.abc import Sequence

from megatron_opdv.data.types import IMAGE_MARK
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.drafts import Region
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.scoring.options import list_options
from megatron_opdv.scoring.text import normalize

BRIEFLY = " Answer with a word or a short phrase."
PLAIN_QUESTION = "What is inside the red box?" + BRIEFLY
GIVES_AWAY = "questions that give their answer away"
RED_BOX = re.compile(r"\b(?:the )?red (?:box|rectangle|frame)\b", re.IGNORECASE)


def problem_of(question: str) -> str:
    """A row's `problem`, from the text of --question."""
    if not question.replace(IMAGE_MARK, "").strip() or re.search(
        r"<[\w|-]+( \d+)?>", question.replace(IMAGE_MARK, "", 1)
    ):
        raise UserError(f"--question must be some text, with no placeholder but one {IMAGE_MARK}")
    return question if IMAGE_MARK in question else f"{IMAGE_MARK}\n{question}"


def gives_away(problem: str, answer: str) -> bool:
    """Whether the question holds the answer, other than as one of several choices."""
    text = normalize(problem.replace(IMAGE_MARK, "").replace(PLAIN_QUESTION, "").replace(BRIEFLY, ""))
    sentences = re.split(r"(?<=[.?!])\s", RED_BOX.sub("", text))
    # Letter case tells the answer "A" from the article.
    word = re.compile(
        rf"(?<!\w)(?<!\d[.,]){re.escape(normalize(answer))}(?!\w|[.,]\d)", re.IGNORECASE * (len(answer) > 1)
    )
    offers = re.compile(r"\bor\b|\w, \w[^,]*, \w")
    return not list_options(problem) and any(
        word.search(each) and not offers.search(each) for each in sentences
    )


def ask_fixed(regions: Sequence[Region], problem: str) -> None:
    """With no model, the answer is the region's label, if it has one."""
    for region in regions:
        if region.label and gives_away(problem, region.label):
            region.left_out.append(Remark(GIVES_AWAY, f"{region.where}: {region.label!r}"))
        else:
            region.rows.append({"problem": problem} | ({"answer": region.label} if region.label else {}))
