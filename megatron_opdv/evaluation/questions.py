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

type SkipRow = Callable[[RowError], None]  # is called with the error of each bad row that is skipped

_MAX_FILE_NAME = 60  # characters


@dataclass(frozen=True)
class Question:
    """The text of one row that is scored. Its images are read only when it is asked."""

    row: int  # the row's index in its benchmark or data file
    problem: str
    answers: tuple[str, ...]  # any of them is right
    options: Mapping[str, str]  # each option's text by its letter; empty for an open question
    id: int  # shared by the rows that ask one question with its options in different orders
    categories: tuple[str, ...] = ()

    @property
    def answer(self) -> str:
        """The first accepted answer."""
        return self.answers[0]


@dataclass(frozen=True)
class QuestionSet:
    """A benchmark or a data file: one column of the results."""

    name: str  # safe as a file name
    title: str  # shown in tables
    suite: str  # sets of one suite may share questions
    questions: Sequence[Question]
    fingerprint: str  # of all the rows, whatever the limit
    read: Callable[[Sequence[Question]], Iterator[Row]]  # yields these questions' rows with images, in order
    bad_rows: int = 0  # rows that were skipped, and so are not among the questions

    def limited(self, count: int | None) -> "QuestionSet":
        """Return the set with a fixed random sample of `count` questions, or with all for None.

        The sample is random because files are sorted by category. A larger count holds every smaller one.
        """
        ids = sorted({question.id for question in self.questions})
        random.Random(0).shuffle(ids)
        kept = set(ids[:count])
        return replace(self, questions=[question for question in self.questions if question.id in kept])


def digest(parts: Iterable[Any]) -> str:
    """Return the SHA-256, in hexadecimal, of values that JSON can hold."""
    state = hashlib.sha256()
    for part in parts:
        state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()


def file_name(text: str) -> str:
    """Return the end of `text` as a name that is safe for a file."""
    safe = "".join(char if char.isalnum() or char in "-_." else "_" for char in text)
    return safe.strip("._")[-_MAX_FILE_NAME:] or "unnamed"


def from_rows(
    rows: RowSet, skip: SkipRow | None = None, held_out: Sequence[int] | None = None
) -> QuestionSet:
    """Make a question set of a user's rows, each of which needs an answer.

    Args:
        rows: The opened data files.
        skip: Is called for each bad row. Without it, the first bad row raises its RowError.
        held_out: The indices of the rows to take. By default, all.
    """
    indices = held_out or range(len(rows))
    questions = []
    image_file_sizes = []
    context_digests = []
    has_images = False
    for index, row in _rows_with_answers(rows, indices, skip):
        question = Question(
            row=index,
            problem=row.problem,
            answers=row.answers,
            options=list_options(row.problem),
            id=index,
            categories=(row.category,) if row.category else (),
        )
        questions.append(question)
        has_images |= bool(row.images)
        if row.context:
            context_digests.append(digest(row.context))
        with suppress(OSError):
            image_file_sizes += [image.stat().st_size for image in row.images if isinstance(image, Path)]
    if not questions:
        raise UserError(
            f"no row of {rows.name} can be scored; run `opdv data check`, and give each an `answer`"
        )
    if not has_images:
        # Raises if the images seem to be in a column that is not read. Rows of plain text are accepted.
        rows.refuse_without_images(always=False)

    path = Path(rows.name).absolute()
    return QuestionSet(
        name=file_name(path.stem),
        title=f"{path.name}, held out" if held_out else path.name,
        suite="files",
        questions=questions,
        # The file sizes change the hash when an image is replaced under the same name. The contexts, which
        # are the rows' earlier chat turns, change it when those turns are read in another way.
        fingerprint=digest([rows.fingerprint, image_file_sizes, *context_digests]),
        read=lambda wanted: (rows[question.row] for question in wanted),
        bad_rows=len(indices) - len(questions),
    )


def _rows_with_answers(
    rows: RowSet, indices: Iterable[int], skip: SkipRow | None
) -> Iterator[tuple[int, Row]]:
    """Yield each index with its row. A row that cannot be read, or has no answer, is skipped or raises."""
    for index in indices:
        try:
            row = rows[index]
            if row.answer is None:
                raise RowError(f"{row.where}: there is no `answer` to score against; add one")
        except RowError as error:
            if skip is None:
                raise
            skip(error)
        else:
            yield index, row
