"""A set of questions to score a model on, and how a user's data file becomes one."""

import hashlib
import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.scoring.answers import list_options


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


def accepted_answers(row: Row) -> tuple[str, ...]:
    """Empty where the row has no answer."""
    return () if row.answer is None else getattr(row, "answers", None) or (row.answer,)


def open_data_file(
    path: Path,
    box_format: str = "xyxy",
    skip: Callable[[RowError], None] | None = None,
    column: Iterable[str] | None = None,
) -> QuestionSet:
    """Any file that training reads. Every row needs an answer; a bad one is raised, or handed to `skip`."""
    rows = open_rows(path, box_format, column)
    questions, sizes, has_images = [], [], False
    for index in range(len(rows)):
        try:
            row = rows[index]
            if row.answer is None:
                raise RowError(f"{row.where}: there is no `answer` to score against; add one")
        except RowError as error:
            if skip is None:
                raise
            skip(error)
            continue
        categories = (category,) if (category := getattr(row, "category", None)) else ()
        questions.append(
            Question(index, row.problem, accepted_answers(row), list_options(row.problem), index, categories)
        )
        has_images |= bool(row.images)
        # File sizes go into the fingerprint, to notice images that are replaced under the same names.
        with suppress(OSError):
            sizes += [image.stat().st_size for image in row.images if isinstance(image, Path)]
    if not questions:
        raise UserError(
            f"no row of {path} can be scored; run `opdv data check {path}`, and give every row an `answer`"
        )
    if not has_images:
        rows.refuse_without_images(always=False)
    return QuestionSet(
        name=file_name(path.stem),
        title=path.name,
        suite="files",
        questions=questions,
        fingerprint=digest([rows.fingerprint, sizes]),
        read=lambda wanted: (rows[question.row] for question in wanted),
        bad_rows=len(rows) - len(questions),
    )
