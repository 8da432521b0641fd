"""The built-in views, and those that plug-ins register."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from megatron_opdv.data import views
from megatron_opdv.data.boxes import crop_box
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.types import Row, View
from megatron_opdv.data.views import Sample, hint_view, negative_view, original_view, pixelated, positive_view
from megatron_opdv.errors import RowError, UserError
from tests.data.samples import encoded, noise, seeded

pytestmark = pytest.mark.fast

PHOTO = noise(120, 80)
OTHER = noise(30, 20, 1)
CROP = noise(16, 12, 2)
BOX = (10, 20, 50, 50)


def sample(images=(PHOTO,), teacher=(), negative=(), index=0, bbox=BOX, answer=None):
    """Return a Sample of a row with these images. Its question has each image's number before its mark."""
    marks = "".join(f"{number}<image>" for number in range(len(images)))
    row = Row(
        index=index,
        where="a.jsonl, line 1",
        problem=marks + "Why?",
        images=tuple(map(encoded, images)),
        bbox=bbox,
        teacher_images=tuple(map(encoded, teacher)),
        negative_images=tuple(map(encoded, negative)),
        answer=answer,
    )
    return Sample(row)


def enlarged(image, left, top, right, bottom):
    """Return this crop of the image at twice each side."""
    cut = Image.fromarray(np.asarray(image)[top:bottom, left:right])
    return cut.resize((2 * cut.width, 2 * cut.height), Image.Resampling.LANCZOS)


def black_rectangle(image):
    """Check that the image's black pixels form one rectangle, and return its left, top, width and height."""
    ys, xs = np.nonzero((np.asarray(image) == 0).all(axis=2))
    width = np.ptp(xs) + 1
    height = np.ptp(ys) + 1
    assert width * height == len(xs)
    return xs.min(), ys.min(), width, height


@pytest.mark.parametrize(
    ("bbox", "cut"),
    [
        (BOX, BOX),
        ((50, 50, 10, 20), BOX),
        ((9.6, 20.4, 50.2, 49.7), BOX),
        ((-30, 60, 40, 900), (0, 60, 40, 80)),
        ((60, 40, 62, 42), (59, 39, 63, 43)),
        ((119, 0, 120, 3), (116, 0, 120, 4)),
    ],
)
def test_zoom_cuts_the_box_and_doubles_it(bbox, cut):
    assert positive_view("zoom", sample(bbox=bbox)) == View("0<image>Why?", (enlarged(PHOTO, *cut),))


def test_the_box_is_applied_to_the_upright_image():
    exif = Image.Exif()
    exif[274] = 6
    stored = encoded(Image.fromarray(np.rot90(np.asarray(PHOTO))), exif=exif)
    row = Row(0, "", "<image>", (stored,), (90, 5, 120, 25))
    assert positive_view("zoom", Sample(row)).images == (enlarged(PHOTO, 90, 5, 120, 25),)


def test_a_thin_box_is_widened_around_its_centre():
    assert crop_box((0, 50, 2000, 52), (2000, 100), "") == (0, 46, 2000, 56)


@pytest.mark.parametrize(
    ("bbox", "cause"),
    [((120, 0, 200, 40), "outside the 120 x 80 image"), ((10, 20, 10, 60), "is empty"), (None, "`bbox`")],
)
def test_useless_boxes_name_the_row(bbox, cause):
    with pytest.raises(RowError, match=f"^a.jsonl, line 1: .*{cause}"):
        positive_view("zoom", sample(bbox=bbox))


@seeded(300)
@given(st.tuples(*[st.floats(-50, 3000)] * 4), st.integers(1, 3000), st.integers(1, 3000))
def test_a_crop_lies_in_the_image_and_holds_the_box(box, width, height):
    (x1, x2), (y1, y2) = sorted(box[::2]), sorted(box[1::2])
    x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
    if x1 >= x2 or y1 >= y2:
        with pytest.raises(RowError):
            crop_box(box, (width, height), "")
        return
    left, top, right, bottom = crop_box(box, (width, height), "")
    assert 0 <= left <= x1 + 0.5 and x2 - 0.5 <= right <= width and right - left >= min(4, width)
    assert 0 <= top <= y1 + 0.5 and y2 - 0.5 <= bottom <= height and bottom - top >= min(4, height)


@pytest.mark.parametrize(("size", "padded"), [((1, 1), (4, 4)), ((1000, 1), (1000, 5)), ((3, 900), (5, 900))])
def test_images_too_small_for_a_processor_are_centred_on_white(size, padded):
    image = noise(*size)
    row = sample([image], [image])
    for view in (original_view(row), positive_view("zoom", row)):
        values = np.asarray(view.images[0])
        assert view.images[0].size == padded
        assert values[values != 255].tobytes() == image.tobytes()


def test_ready_images_win_and_nothing_else_is_decoded():
    row = Row(0, "", "<image>Why?", (b"never read",), BOX, (encoded(CROP),), (encoded(OTHER),))
    positive = positive_view("zoom", Sample(row))
    assert positive == View("<image>Why?", (CROP,))
    assert negative_view("none", Sample(row), positive, 1, 1) == View("<image>Why?", (OTHER,))


def test_an_image_is_decoded_once_and_never_changed():
    row = sample()
    student = original_view(row)
    for name in views.NEGATIVE_VIEWS:
        negative_view(name, row, positive_view("original", row), 1, 1)
    assert positive_view("repeat", row).images[1] is student.images[0]
    assert student.images == (PHOTO,)


def test_several_images():
    both = (PHOTO, OTHER)
    assert positive_view("zoom", sample(both)).images == (enlarged(PHOTO, *BOX), OTHER)
    assert positive_view("zoom", sample(both, [CROP])).images == (CROP, OTHER)
    assert positive_view("zoom", sample(both, [CROP, PHOTO])).images == (CROP, PHOTO)
    assert positive_view("zoom", sample(teacher=[CROP, OTHER])) == View("0<image><image>Why?", (CROP, OTHER))
    repeated = View("0<image><image>1<image><image>Why?", (PHOTO, PHOTO, OTHER, OTHER))
    assert positive_view("repeat", sample(both)) == repeated
    assert negative_view("none", sample(both), repeated, 1, 1) == View("01Why?")
    masked = negative_view("mask", sample(both), repeated, 1, 1)
    assert all(black_rectangle(image)[2] > 1 for image in masked.images)


def test_a_text_only_row_is_its_text_in_every_view():
    row = sample((), bbox=None)
    assert {positive_view(name, row) for name in views.POSITIVE_VIEWS} == {View("Why?")}
    assert {negative_view(name, row, View("Why?"), 1, 1) for name in views.NEGATIVE_VIEWS} == {View("Why?")}


def test_masks_cover_a_third_with_uniform_aspect_and_place():
    row, view = sample(), View("<image>", (noise(150, 150),))
    masks = [negative_view("mask", row, view, 7, step).images[0] for step in range(400)]
    left, top, width, height = np.array([black_rectangle(mask) for mask in masks]).T
    assert np.allclose(width * height, 150 * 150 / 3, rtol=0.01)
    for values in ((width / height - 0.5) / 1.5, left / (150 - width), top / (150 - height)):
        # Kolmogorov's bound at the 1% level.
        assert np.abs(np.sort(values) - np.linspace(0, 1, 400)).max() < 1.63 / 400**0.5
    kept = np.asarray(masks[0]) != 0
    assert (np.asarray(masks[0])[kept] == np.asarray(view.images[0])[kept]).all()


@pytest.mark.parametrize("size", [(600, 10), (10, 600)])
def test_a_thin_image_loses_a_third_too(size):
    masked = negative_view("mask", sample(), View("<image>", (noise(*size),)), 1, 1)
    assert np.prod(black_rectangle(masked.images[0])[2:]) == 2000


@pytest.mark.parametrize("name", ["mask", "prune"])
def test_randomness_comes_from_seed_step_and_row_alone(name):
    def draw(seed, step, index):
        return negative_view(name, sample(index=index), View("<image>", (PHOTO,)), seed, step)

    assert draw(1, 2, 3) == draw(1, 2, 3)
    assert all(draw(1, 2, 3) != draw(*other) for other in [(2, 2, 3), (1, 3, 3), (1, 2, 4), (1, 3, 2)])


def test_prune_leaves_the_pixels():
    pruned = negative_view("prune", sample(), View("<image>", (PHOTO,)), 1, 1)
    assert (pruned.images, pruned.drop_fraction) == ((PHOTO,), 0.3)


def test_blur_spreads_an_edge_by_sigma_15():
    edge = np.zeros((8, 300, 3), np.uint8)
    edge[:, 150:] = 255
    blurred = negative_view("blur", sample(), View("<image>", (Image.fromarray(edge),)), 1, 1)
    kernel = np.diff(np.asarray(blurred.images[0])[4, :, 0] / 255)
    assert (kernel @ (np.arange(299) - 149) ** 2) ** 0.5 == pytest.approx(15, abs=0.3)


def test_pixelated_keeps_the_size_and_a_tenth_of_each_side():
    values = np.asarray(pixelated(View("<image>", (PHOTO,))).images[0])
    assert (values == values[::10, ::10].repeat(10, axis=0).repeat(10, axis=1)).all()
    assert len(np.unique(values.reshape(-1, 3), axis=0)) > 48


def test_the_hint_follows_the_question_and_adds_no_mark():
    view = hint_view(sample(answer="{x} <image>"))
    assert view.text.startswith("0<image>Why?\n\n") and "{x}" in view.text
    assert (view.text.count("<image>"), view.images) == (1, (PHOTO,))
    with pytest.raises(RowError, match="line 1: this method needs an answer"):
        hint_view(sample())


def test_users_add_views(monkeypatch):
    monkeypatch.setattr(views, "POSITIVE_VIEWS", {})
    monkeypatch.setattr(views, "NEGATIVE_VIEWS", {})
    views.register_positive_view("other")(lambda row: View(row.row.problem, (OTHER,)))
    views.register_negative_view("lost")(lambda positive, rng: View(positive.text))
    positive = positive_view("other", sample())
    assert positive.images == (OTHER,)
    with pytest.raises(UserError, match="1 <image> marks for 0 images"):
        negative_view("lost", sample(), positive, 1, 1)
    with pytest.raises(UserError, match="--positive-view zom is unknown; choose one of other"):
        positive_view("zom", sample())


def test_each_box_gives_a_crop_and_padding_grows_it_as_far_as_the_image_goes(data, tmp_path):
    noise(60, 40, 1).save(tmp_path / "b.png")
    boxes = [[10, 20, 50, 40], [0, 0, 20, 10]]
    path = data({"bbox": boxes}, {"bbox": boxes, "images": ["a.png", "b.png"], "problem": "?"})
    wanted = {0: [(10, 20, 50, 40), (0, 0, 20, 10)], 0.5: [(0, 10, 70, 50), (0, 0, 30, 15)]}
    for padding, cuts in wanted.items():
        for row, second in zip(
            open_rows(path, box_padding=padding), (noise(120, 80), noise(60, 40, 1)), strict=True
        ):
            crops = [image.crop(cut) for image, cut in zip((noise(120, 80), second), cuts, strict=True)]
            zoomed = [
                crop.resize((2 * crop.width, 2 * crop.height), Image.Resampling.LANCZOS) for crop in crops
            ]
            view = positive_view("zoom", Sample(row))
            assert [each.tobytes() for each in view.images] == [each.tobytes() for each in zoomed]
            sizes = [image.size for image in Sample(row).images]
            assert views.positive_sizes("zoom", row, sizes) == [each.size for each in zoomed]


@pytest.mark.parametrize("teacher", [(), (CROP,)])
def test_framed_centres_the_zoomed_crop_on_a_white_square(teacher):
    row_sample = sample(images=(PHOTO, OTHER), teacher=teacher)
    crop, _ = positive_view("zoom", row_sample).images
    framed, untouched = positive_view("framed", row_sample).images

    side = 25 if teacher else 128  # 1.6 times the longer side of a 16 × 12 or an 80 × 60 crop
    expected = np.full((side, side, 3), 255, np.uint8)
    top = (side - crop.height) // 2
    left = (side - crop.width) // 2
    expected[top : top + crop.height, left : left + crop.width] = np.asarray(crop)
    assert np.array_equal(np.asarray(framed), expected)
    assert np.array_equal(np.asarray(untouched), np.asarray(OTHER))
    assert views.positive_sizes("framed", row_sample.row, [PHOTO.size, OTHER.size]) == [
        (side, side),
        (30, 20),
    ]


def test_a_long_crop_is_scaled_down_into_the_largest_frame():
    strip = Image.new("RGB", (10_000, 100))
    row_sample = sample(teacher=(strip,))
    (framed,) = positive_view("framed", row_sample).images
    assert framed.size == (4096, 4096)
    assert black_rectangle(framed)[2:] == (2560, 26)
    assert views.positive_sizes("framed", row_sample.row, [PHOTO.size]) == [framed.size]
