"""What the student and the two teachers are shown of one row.

A view is text and images, with a "mark" (`<image>`) in the text for each image. The student sees the row's
own. The Positive Teacher sees an easier view, such as a crop (`zoom`) or the images at a higher resolution
(`sharp`). The Negative Teacher sees a degraded copy of that. A token's "margin" is its log-probability on the
positive view minus that on the negative one. The "search" looks for a helpful crop of each row before
training.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import cycle

from PIL import Image, ImageFilter

from megatron_opdv.config.registry import CHOICES
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.boxes import Size, crop_box, usable_size
from megatron_opdv.data.image_edits import (
    frame,
    framed_size,
    mask_random_rectangle,
    pad_to_usable_size,
    pixelate,
    zoomed_size,
)
from megatron_opdv.data.images import image_size, load_image
from megatron_opdv.data.types import IMAGE_MARK, ImageSource, Row, View
from megatron_opdv.errors import RowError, UserError

CROP_VIEWS = ("zoom", "framed")  # the positive views that need a box or `teacher_images`
SHARP_VIEWS = ("sharp", "search")  # those planned at the sharp view's size: `search` falls back on it
BLUR_SIGMA = 15
PRUNE_FRACTION = 0.3
HINT = "\n\nA reference answer is given here:\n{}\n\nStudy it, then answer the question in your own way.\n"
NO_ZOOM = (
    "there is nothing to zoom in on; give `bbox` or `teacher_images`, name its column with --column, "
    "or pass --positive-view sharp or search"
)
NO_ANSWER = "this method needs an answer; give `answer`, or use a method that needs none, such as opd-v"


class Sample:
    """A row whose images are each decoded once, on first use. Views share them, so draw on a copy."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._decoded: dict[ImageSource, Image.Image] = {}

    def load(self, source: ImageSource) -> Image.Image:
        """Return one of the row's images as upright RGB. Raises RowError if it cannot be decoded."""
        if source not in self._decoded:
            self._decoded[source] = load_image(source, self.row.where)
        return self._decoded[source]

    def with_row(self, row: Row) -> "Sample":
        """Return a sample of a changed copy of the row, which shares this one's decoded images."""
        sample = Sample(row)
        sample._decoded = self._decoded
        return sample

    @property
    def images(self) -> tuple[Image.Image, ...]:
        """The row's `images`, decoded."""
        return tuple(self.load(source) for source in self.row.images)


type PositiveView = Callable[[Sample], View]
type NegativeView = Callable[[View, random.Random], View]

POSITIVE_VIEWS: dict[str, PositiveView] = CHOICES["positive_view"]
NEGATIVE_VIEWS: dict[str, NegativeView] = CHOICES["negative_view"]


def register_positive_view(name: str) -> Callable[[PositiveView], PositiveView]:
    """Return a decorator that registers `function(sample) -> View` as --positive-view `name`."""

    def register(function: PositiveView) -> PositiveView:
        POSITIVE_VIEWS[name] = function
        return function

    return register


def register_negative_view(name: str) -> Callable[[NegativeView], NegativeView]:
    """Return a decorator that registers `function(positive, rng) -> View` as --negative-view `name`."""

    def register(function: NegativeView) -> NegativeView:
        NEGATIVE_VIEWS[name] = function
        return function

    return register


@register_positive_view("original")
def original_view(sample: Sample) -> View:
    """Return the row as it is: what the student is trained and tested on."""
    return _make_usable(sample.row.view(sample.images))


def positive_view(name: str, sample: Sample) -> View:
    """Return the Positive Teacher's view, by its registered `name`. A row with no image is shown as it is."""
    build = _look_up(POSITIVE_VIEWS, "--positive-view", name)
    if not sample.row.images:
        return original_view(sample)
    view = build(sample).with_context(sample.row.context)
    return _make_usable(view)


def view_for_row(name: str, row: Row) -> str:
    """Return the positive view that a row takes under --positive-view `name`: `auto` is `zoom` or `sharp`.

    Raises:
        RowError: If the row would take `sharp` only because its boxes are in a column that is not read.
    """
    if name != "auto":
        return name
    if row.has_crop:
        return "zoom"
    if row.box_hint:
        raise RowError(f"{row.where}: {row.box_hint}; or to train without boxes, pass --positive-view sharp")
    return "sharp"


def positive_sizes(name: str | None, row: Row, sizes: list[Size]) -> list[Size]:
    """Predict the image sizes of a built-in positive view, with no pixel decoded.

    Args:
        name: The row's positive view, from `view_for_row`.
        row: The row.
        sizes: The width and height of each of the row's images.

    Returns:
        The width and height of each image of the view; empty for a view that is not built in.
    """
    if name in ("original", *SHARP_VIEWS):
        view_sizes = sizes
    elif name == "repeat":
        view_sizes = sizes + sizes
    elif name == "zoom":
        view_sizes = _with_replaced_sizes(sizes, _crop_sizes(row, sizes))
    elif name == "framed":
        view_sizes = _with_replaced_sizes(sizes, [framed_size(size) for size in _crop_sizes(row, sizes)])
    else:
        return []
    return [usable_size(size) for size in view_sizes]


def negative_view(name: str, sample: Sample, positive: View, seed: int, step: int) -> View:
    """Return the Negative Teacher's view: the same on every rank and after a resume, and new at each step.

    Args:
        name: The value of --negative-view. A row's own `negative_images` are used instead, if it has any.
        sample: The row and its images.
        positive: The Positive Teacher's view, which this one is made from.
        seed: The run's seed.
        step: The training step.
    """
    build = _look_up(NEGATIVE_VIEWS, "--negative-view", name)
    row = sample.row
    if not row.images:
        return positive
    if row.negative_images:
        view = _with_replaced_images(sample, map(sample.load, row.negative_images))
    else:
        rng = random.Random(f"{seed}/{step}/{row.index}")
        view = build(positive, rng).with_context(positive.context)
    if view.images:  # both teachers see one resolution, or the margin would measure that difference too
        view = replace(view, sharp=positive.sharp)
    return _make_usable(view)


def opd_v_views(settings: Settings, sample: Sample, step: int) -> list[View]:
    """Return the views of OPD-V's two teachers at `step`: the positive, then the negative."""
    positive = positive_view(settings.positive_view, sample)
    negative = negative_view(settings.negative_view, sample, positive, settings.seed, step)
    return [positive, negative]


def hint_view(sample: Sample) -> View:
    """Return the student's view with the row's answer after the question, for --method opsd's teacher."""
    row = sample.row
    if row.answer is None:
        raise RowError(f"{row.where}: {NO_ANSWER}")
    view = original_view(sample)
    answer = row.answer.replace(IMAGE_MARK, "[image]")
    return replace(view, text=view.text + HINT.format(answer))


def pixelated(view: View) -> View:
    """Return the view with each image pixelated. The number of visual tokens stays the same."""
    return _map_images(view, pixelate)


@register_positive_view("auto")
def _auto(sample: Sample) -> View:
    """Show `zoom` if the row has a box or `teacher_images`, and else `sharp`."""
    return POSITIVE_VIEWS[view_for_row("auto", sample.row)](sample)


@register_positive_view("sharp")
def _sharp(sample: Sample) -> View:
    """Show the row's own images, at a higher resolution than the student's."""
    return replace(sample.row.view(sample.images), sharp=True)


@register_positive_view("search")
def _search(sample: Sample) -> View:
    """Show the crop that the search has found for the row, or `sharp` if it has found none."""
    return _zoom(sample) if sample.row.crop_is_found else _sharp(sample)


@register_positive_view("zoom")
def _zoom(sample: Sample) -> View:
    """Show the row's `teacher_images`, or else an enlarged crop of each of its boxes."""
    return _with_replaced_images(sample, _crops(sample))


@register_positive_view("framed")
def _framed(sample: Sample) -> View:
    """Show what `zoom` shows, with each crop centred on a white square."""
    return _with_replaced_images(sample, [frame(crop) for crop in _crops(sample)])


def _crops(sample: Sample) -> list[Image.Image]:
    """Return the row's `teacher_images`, or else an enlarged crop of each of its boxes."""
    row = sample.row
    if row.teacher_images:
        return [sample.load(source) for source in row.teacher_images]
    if row.bbox is None:
        raise RowError(f"{row.where}: {NO_ZOOM}")
    crops = []
    for box, source in zip(row.boxes, cycle(row.images)):
        image = sample.load(source)
        crop = image.crop(crop_box(box, image.size, row.where))
        crops.append(crop.resize(zoomed_size(crop.size), Image.Resampling.LANCZOS))
    return crops


def _crop_sizes(row: Row, sizes: list[Size]) -> list[Size]:
    """Return the sizes of the images that `_crops` would return, given the `sizes` of the row's images."""
    if row.teacher_images:
        return [image_size(source, row.where) for source in row.teacher_images]
    crop_sizes = []
    for box, size in zip(row.boxes, cycle(sizes)):
        left, top, right, bottom = crop_box(box, size, row.where)
        crop_sizes.append(zoomed_size((right - left, bottom - top)))
    return crop_sizes


def _with_replaced_sizes(sizes: list[Size], crop_sizes: list[Size]) -> list[Size]:
    """Return the image sizes of a view in which crops replace the row's images, which have these `sizes`."""
    if not crop_sizes or len(crop_sizes) == len(sizes):
        return crop_sizes
    return crop_sizes + sizes[1:]  # the crops replace the first image only


@register_positive_view("repeat")
def _repeat(sample: Sample) -> View:
    """Show each image twice in a row."""
    images = []
    for image in sample.images:
        images += [image, image]
    return sample.row.view(tuple(images)).with_marks(count=2)


@register_negative_view("mask")
def _mask(positive: View, rng: random.Random) -> View:
    """Cover a random rectangle of each image."""
    return _map_images(positive, lambda image: mask_random_rectangle(image, rng))


@register_negative_view("blur")
def _blur(positive: View, rng: random.Random) -> View:
    """Blur each image."""
    blur = ImageFilter.GaussianBlur(BLUR_SIGMA)
    return _map_images(positive, lambda image: image.filter(blur))


@register_negative_view("prune")
def _prune(positive: View, rng: random.Random) -> View:
    """Keep the images, but have a random share of their visual tokens dropped after encoding."""
    return replace(positive, drop_fraction=PRUNE_FRACTION, drop_seed=rng.getrandbits(31))


@register_negative_view("none")
def _none(positive: View, rng: random.Random) -> View:
    """Show the text with no image."""
    view = View(positive.text, context=positive.context)
    while view.marks:  # removing a mark from "<ima<image>ge>" leaves a new one
        view = view.with_marks(count=0)
    return view


def _look_up[F](registry: dict[str, F], flag: str, name: str) -> F:
    """Return the view function that is registered as `name`, or raise a UserError that lists the choices."""
    if name not in registry:
        raise UserError(f"{flag} {name} is unknown; choose one of {', '.join(registry)}")
    return registry[name]


def _map_images(view: View, edit: Callable[[Image.Image], Image.Image]) -> View:
    """Return the view with `edit` applied to each of its images, in order."""
    return replace(view, images=tuple(edit(image) for image in view.images))


def _with_replaced_images(sample: Sample, replacements: Iterable[Image.Image]) -> View:
    """Return the row's view with other images.

    If there are as many replacements as images, each replaces one. Otherwise all of them together
    replace the first image.
    """
    row = sample.row
    images = tuple(replacements)
    if len(images) == len(row.images):
        return row.view(images)
    later_images = tuple(sample.load(source) for source in row.images[1:])
    return row.view(images + later_images).with_marks(len(images), first_only=True)


def _make_usable(view: View) -> View:
    """Check that the view has one <image> mark for each image, and pad images that are too small or thin."""
    marks = view.marks
    if marks != len(view.images):
        raise UserError(
            f"a view has {marks} {IMAGE_MARK} marks for {len(view.images)} images; make them agree"
        )
    return _map_images(view, pad_to_usable_size)
