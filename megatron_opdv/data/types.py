"""What flows through the data path: a row becomes views, and a view becomes a prompt."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGE_MARK = "<image>"  # stands in a text where an image goes

type ImageSource = Path | bytes  # an image file's path, or its content
type Box = tuple[float, float, float, float]


class JsonNumber(str):
    """A JSON file's decimal number, kept as it was written: the answer 3.10 must not become 3.1."""


class Turn(NamedTuple):
    """One message of a chat."""

    role: str  # "system", "user" or "assistant"
    text: str


class TextLine(NamedTuple):
    """One line of a page's text layer."""

    text: str
    box: Box  # in pixels of the page's image


@dataclass(frozen=True)
class Row:
    """One record of a data file, with no image decoded.

    Attributes:
        index: The row's position in its data set, from 0.
        where: The row's location as messages name it, such as "train.jsonl, line 8".
        problem: The question. Together with `context`, it holds one IMAGE_MARK for each image.
        images: The images that the student is shown.
        bbox: The region that the question is about: x1, y1, x2, y2 in pixels of the upright first image.
        teacher_images: Ready-made crops for the Positive Teacher, used instead of `bbox`.
        negative_images: Ready-made images for the Negative Teacher, used instead of --negative-view.
        answer: The reference answer.
        context: The chat before the question.
        more_boxes: Further boxes: all on the only image, or one for each further image.
        more_answers: Further answers that are as right as `answer`.
        category: A label by which evaluation groups its results.
        source: The file name of the photo or page that the row's image was made from.
        source_key: A key that is equal in all rows made from one photo, or from copies of it.
        box_hint: In a row with no box, advice to pass --column, if an ignored column seems to hold boxes.
        text_lines: The lines of text in the first image, among which --positive-view search looks.
        crop_is_found: Whether `bbox` is the crop that this search found, and not the file's own.
    """

    index: int
    where: str
    problem: str
    images: tuple[ImageSource, ...] = ()
    bbox: Box | None = None
    teacher_images: tuple[ImageSource, ...] = ()
    negative_images: tuple[ImageSource, ...] = ()
    answer: str | None = None
    context: tuple[Turn, ...] = ()
    more_boxes: tuple[Box, ...] = ()
    more_answers: tuple[str, ...] = ()
    category: str | None = None
    source: str | None = None
    source_key: str | None = None
    box_hint: str | None = None
    text_lines: tuple[TextLine, ...] = ()
    crop_is_found: bool = False

    @property
    def has_crop(self) -> bool:
        """Whether the row says where to zoom in, by a box or by `teacher_images`."""
        return bool(self.teacher_images) or self.bbox is not None

    @property
    def boxes(self) -> tuple[Box, ...]:
        """All of the row's boxes; empty if it has none."""
        if not self.bbox:
            return ()
        return (self.bbox, *self.more_boxes)

    @property
    def answers(self) -> tuple[str, ...]:
        """All of the row's accepted answers; empty if it has none."""
        if self.answer is None:
            return ()
        return (self.answer, *self.more_answers)

    def with_found_crop(self, box: Box) -> Row:
        """Return the row with a crop that the search found, in place of its own boxes and crops."""
        return replace(self, bbox=box, more_boxes=(), teacher_images=(), crop_is_found=True)

    def view(self, images: tuple[Image, ...] = ()) -> View:
        """Return a view of the row's question and context with these decoded images."""
        return View(self.problem, images, context=self.context)


class RowSource(Protocol):
    """Rows by index, each parsed when it is asked for. Threads may share one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row:
        """Parse one row. Raises RowError if this row is bad; the other rows stay readable."""


@dataclass(frozen=True)
class View:
    """What a model is shown: text with one IMAGE_MARK for each image.

    Attributes:
        text: The user's last message.
        images: Upright RGB images, in the order of their marks.
        sharp: Whether the images keep more pixels than the student's; see `PromptBuilder.sharpen`.
        drop_fraction: The share of the visual tokens that is left out after encoding.
        drop_seed: The seed that chooses which visual tokens are left out.
        context: The chat before `text`, which may hold some of the marks. A teacher's view that has
            none is given its row's.
    """

    text: str
    images: tuple[Image, ...] = ()
    drop_fraction: float = 0.0
    drop_seed: int = 0
    context: tuple[Turn, ...] = ()
    sharp: bool = False

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The whole chat: the context, then the user's last message."""
        return (*self.context, Turn("user", self.text))

    @property
    def shows_images(self) -> bool:
        """Whether the language model gets any visual token: there is an image, and not all are left out."""
        return bool(self.images) and self.drop_fraction < 1

    @property
    def marks(self) -> int:
        """The number of IMAGE_MARKs in the whole chat."""
        return sum(turn.text.count(IMAGE_MARK) for turn in self.turns)

    def with_marks(self, count: int, first_only: bool = False) -> View:
        """Return a copy in which each IMAGE_MARK, or only the chat's first, is repeated `count` times."""
        repeated = IMAGE_MARK * count
        turns = list(self.turns)
        for index, (role, text) in enumerate(self.turns):
            if IMAGE_MARK not in text:
                continue
            if first_only:
                turns[index] = Turn(role, text.replace(IMAGE_MARK, repeated, 1))
                break
            turns[index] = Turn(role, text.replace(IMAGE_MARK, repeated))
        return replace(self, text=turns[-1].text, context=tuple(turns[:-1]))

    def with_context(self, context: tuple[Turn, ...]) -> View:
        """Return the view with `context` as the chat before it, unless it already has a context."""
        if self.context:
            return self
        return replace(self, context=context)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A view after the model's chat template and image processor.

    Attributes:
        view: The view that the prompt was built from.
        token_ids: [length], with each image's placeholder expanded to its visual tokens.
        pixels: The image processor's outputs, by name; empty if the view has no image.
    """

    view: View
    token_ids: Tensor
    pixels: dict[str, Tensor]
