"""A set of questions to score a model on, and how a user's data file becomes one."""

import hashlib
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_opdv.data.collection.row_set import RowSet
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.scoring.options import list_options


@dataclass(frozen=True)
class Question:
    row: int
    problem: str
    answers: tuple[str, ...]  # any of them is right
    options: Mapping[str, str]  # empty for an open question
    id: int  # shared by the rows that ask one question with its options in different orders
    categories: tuple[str, ...] = ()

    @property
    def answer(self) -> str:
        return self.answers[0]


@dataclass(frozen=True)
class QuestionSet:
    name: str  # safe as a file name
    title: str
    suite: str  # sets of one suite may share questions
    questions: Sequence[Question]
    fingerprint: str  # of all the rows, whatever the limit
    read: Callable[[Sequence[Question]], Iterator[Row]]  # these questions' rows with their images, in order
    bad_rows: int = 0

    def limited(self, count: int | None) -> "QuestionSet":
        """A fixed random sample, as files are sorted by category. A larger count holds every smaller one."""
        ids = sorted({question.id for question in self.questions})
        random.Random(0).shuffle(ids)
        kept = set(ids[:count])
        return replace(self, questions=[question for question in self.questions if question.id in kept])


def digest(parts: Iterable[Any]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()


def file_name(text: str) -> str:
    return "".join(c if c.isalnum() or c in "-_." else "_" for c in text).strip("._")[-60:] or "unnamed"


def from_rows(
    rows: RowSet, skip: Callable[[RowError], None] | None = None, held_out: Sequence[int] | None = None
) -> QuestionSet:
    """All of them, or those with these indices. Each needs an answer; a bad one is raised, or skipped."""
    indices = held_out or range(len(rows))
    questions, sizes, contexts, has_images = [], [], [], False
    for index in indices:
        try:
            row = rows[index]
            if row.answer is None:
                raise RowError(f"{row.where}: there is no `answer` to score against; add one")
        except RowError as error:
            if skip is None:
                raise
            skip(error)
            continue
        categories = (row.category,) if row.category else ()
        questions.append(
            Question(index, row.problem, row.answers, list_options(row.problem), index, categories)
        )
        has_images |= bool(row.images)
        contexts += [digest(row.context)] * bool(row.context)
        # File sizes go into the fingerprint, to notice images that are replaced under the same names.
        with suppress(OSError):
            sizes += [image.stat().st_size for image in row.images if isinstance(image, Path)]
    if not questions:
        raise UserError(
            f"no row of {rows.name} can be scored; run `opdv data check`, and give each an `answer`"
        )
    if not has_images:
        rows.refuse_without_images(always=False)
    path = Path(rows.name).absolute()
    return QuestionSet(
        name=file_name(path.stem),
        title=f"{path.name}, held out" if held_out else path.name,
        suite="files",
        questions=questions,
        # With the contexts, so that responses to the first release's pasted system messages are not reused.
        fingerprint=digest([rows.fingerprint, sizes, *contexts]),
        read=lambda wanted: (rows[question.row] for question in wanted),
        bad_rows=len(indices) - len(questions),
    )
