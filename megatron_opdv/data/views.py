"""What the student and the two teachers are shown of one row."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import cycle

from PIL import Image, ImageFilter

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.boxes import Size, crop_box, usable_size
from megatron_opdv.data.degrade import degraded
from megatron_opdv.data.images import MAX_PIXELS, image_size, load_image
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import IMAGE_MARK, ImageSource, Row, View
from megatron_opdv.errors import RowError, UserError

ZOOM = 2
MASK_AREA = 1 / 3
BLUR_SIGMA = 15
PRUNE_FRACTION = 0.3
PIXELATE_SCALE = 0.1
HINT = "\n\nA reference answer is given here:\n{}\n\nStudy it, then answer the question in your own way.\n"
NO_ZOOM = "there is nothing to zoom in on; give `bbox` or `teacher_images`, or name its column with --column"
NO_ANSWER = "this method needs an answer; give `answer`, or use a method that needs none, such as opd-v"


class Sample:
    """A row whose images are each decoded once, on first use. Views share them, so draw on a copy."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._decoded: dict[ImageSource, Image.Image] = {}

    def load(self, source: ImageSource) -> Image.Image:
        if source not in self._decoded:
            self._decoded[source] = load_image(source, self.row.where)
        return self._decoded[source]

    @property
    def images(self) -> tuple[Image.Image, ...]:
        return tuple(map(self.load, self.row.images))


type PositiveView = Callable[[Sample], View]
type NegativeView = Callable[[View, random.Random], View]

POSITIVE_VIEWS: dict[str, PositiveView] = {}
NEGATIVE_VIEWS: dict[str, NegativeView] = {}


def register_positive_view(name: str) -> Callable[[PositiveView], PositiveView]:
    """Make `function(sample) -> View` a choice of --positive-view."""
    return lambda function: _register(POSITIVE_VIEWS, name, function)


def register_negative_view(name: str) -> Callable[[NegativeView], NegativeView]:
    """Make `function(positive, rng) -> View` a choice of --negative-view."""
    return lambda function: _register(NEGATIVE_VIEWS, name, function)


def original_view(sample: Sample) -> View:
    """The row as it is: what the student is tested on, and by default trained on."""
    return _usable(sample.row.view(sample.images))


def student_view(settings: Settings, prompts: PromptBuilder | None, sample: Sample, step: int) -> View:
    """What the student samples from and trains on. It is the same on every rank and after a resume."""
    clean = original_view(sample)
    if settings.student_view == "original":
        return clean
    rng = random.Random(f"student/{settings.seed}/{step}/{sample.row.index}")
    images = (
        degraded(each, rng, prompts.kept_share(each.size, clean) if prompts else 1) for each in clean.images
    )
    view = _usable(replace(clean, images=tuple(images)))
    if prompts and prompts.length(view) > prompts.length(clean):
        # Rounding can give a smaller image more tokens, and the run is planned for the clean one's.
        pairs = zip(view.images, clean.images, strict=True)
        return replace(view, images=tuple(small.resize(whole.size) for small, whole in pairs))
    return view


def positive_view(name: str, sample: Sample) -> View:
    """The Positive Teacher's view."""
    function = _find(POSITIVE_VIEWS, "--positive-view", name)
    return (
        _usable(function(sample).with_context(sample.row.context))
        if sample.row.images
        else original_view(sample)
    )


def positive_sizes(name: str | None, row: Row, sizes: list[Size]) -> list[Size]:
    """A built-in positive view's image sizes, from the student's `sizes`; empty for any other view."""
    seen = {"original": sizes, "repeat": sizes * 2}.get(name or "", [])
    if name == "zoom" and row.teacher_images:
        seen = [image_size(source, row.where) for source in row.teacher_images]
        seen += sizes[1:] * (len(seen) != len(sizes))
    elif name == "zoom" and row.bbox:
        cuts = (crop_box(box, size, row.where) for box, size in zip(row.boxes, cycle(sizes)))
        seen = [_zoomed((right - left, bottom - top)) for left, top, right, bottom in cuts]
        seen += sizes[len(seen) :]
    return [usable_size(size) for size in seen]


def negative_view(name: str, sample: Sample, positive: View, seed: int, step: int) -> View:
    """The Negative Teacher's view: the same on every rank and after a resume, and new at each step."""
    function = _find(NEGATIVE_VIEWS, "--negative-view", name)
    row = sample.row
    if not row.images:
        return positive
    if row.negative_images:
        return _usable(_swap(sample, map(sample.load, row.negative_images)))
    return _usable(
        function(positive, random.Random(f"{seed}/{step}/{row.index}")).with_context(positive.context)
    )


def opd_v_views(settings: Settings, sample: Sample, step: int) -> list[View]:
    positive = positive_view(settings.positive_view, sample)
    return [positive, negative_view(settings.negative_view, sample, positive, settings.seed, step)]


def hint_view(sample: Sample) -> View:
    """The student's view with the answer after the question: the teacher of opsd."""
    if sample.row.answer is None:
        raise RowError(f"{sample.row.where}: {NO_ANSWER}")
    view = original_view(sample)
    return replace(view, text=view.text + HINT.format(sample.row.answer.replace(IMAGE_MARK, "[image]")))


def pixelated(view: View) -> View:
    """Shrink each image to a tenth and enlarge it again, so that the token count stays the same."""

    def coarsen(image: Image.Image) -> Image.Image:
        width, height = (max(1, round(side * PIXELATE_SCALE)) for side in image.size)
        small = image.resize((width, height), Image.Resampling.BILINEAR)
        return small.resize(image.size, Image.Resampling.NEAREST)

    return replace(view, images=tuple(map(coarsen, view.images)))


def _register[F](registry: dict[str, F], name: str, function: F) -> F:
    registry[name] = function
    return function


def _find[F](registry: dict[str, F], flag: str, name: str) -> F:
    if name not in registry:
        raise UserError(f"{flag} {name} is unknown; choose one of {', '.join(registry)}")
    return registry[name]


def _swap(sample: Sample, replacements: Iterable[Image.Image]) -> View:
    """Replace the images one for one, or else the first image by all the replacements."""
    row, images = sample.row, tuple(replacements)
    if len(images) == len(row.images):
        return row.view(images)
    return row.view((*images, *map(sample.load, row.images[1:]))).with_marks(len(images), first_only=True)


def _usable(view: View) -> View:
    """Centre on white any image that a processor would refuse as too small or too thin."""
    if (marks := view.marks) != len(view.images):
        raise UserError(
            f"a view has {marks} {IMAGE_MARK} marks for {len(view.images)} images; make them agree"
        )

    def pad(image: Image.Image) -> Image.Image:
        width, height = usable_size(image.size)
        if (width, height) == image.size:
            return image
        canvas = Image.new("RGB", (width, height), "white")
        canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        return canvas

    return replace(view, images=tuple(map(pad, view.images)))


register_positive_view("original")(original_view)


@register_positive_view("zoom")
def _zoom(sample: Sample) -> View:
    row = sample.row
    if row.teacher_images:
        return _swap(sample, map(sample.load, row.teacher_images))
    if row.bbox is None:
        raise RowError(f"{row.where}: {NO_ZOOM}")
    pairs = zip(row.boxes, map(sample.load, cycle(row.images)), strict=False)
    crops = (image.crop(crop_box(box, image.size, row.where)) for box, image in pairs)
    return _swap(sample, (crop.resize(_zoomed(crop.size), Image.Resampling.LANCZOS) for crop in crops))


def _zoomed(size: Size) -> Size:
    factor = ZOOM if math.prod(size) * ZOOM**2 <= MAX_PIXELS else 1
    return size[0] * factor, size[1] * factor


@register_positive_view("repeat")
def _repeat(sample: Sample) -> View:
    return sample.row.view(tuple(image for image in sample.images for _ in range(2))).with_marks(2)


@register_negative_view("mask")
def _mask(positive: View, rng: random.Random) -> View:
    def cover(image: Image.Image) -> Image.Image:
        area = image.width * image.height * MASK_AREA
        # If the random aspect ratio does not fit a thin image, change the ratio and keep the area.
        wanted = max(math.sqrt(area * rng.uniform(0.5, 2.0)), area / image.height)
        width = min(max(round(wanted), 1), image.width)
        height = min(max(round(area / width), 1), image.height)
        left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
        covered = image.copy()
        covered.paste((0, 0, 0), (left, top, left + width, top + height))
        return covered

    return replace(positive, images=tuple(map(cover, positive.images)))


@register_negative_view("blur")
def _blur(positive: View, rng: random.Random) -> View:
    blur = ImageFilter.GaussianBlur(BLUR_SIGMA)
    return replace(positive, images=tuple(image.filter(blur) for image in positive.images))


@register_negative_view("prune")
def _prune(positive: View, rng: random.Random) -> View:
    return replace(positive, drop_fraction=PRUNE_FRACTION, drop_seed=rng.getrandbits(31))


@register_negative_view("none")
def _none(positive: View, rng: random.Random) -> View:
    view = View(positive.text, context=positive.context)
    while view.marks:  # removing a mark from "<ima<image>ge>" leaves a new one
        view = view.with_marks(0)
    return view
