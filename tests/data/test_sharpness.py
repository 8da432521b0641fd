"""The sharp view's resolution, which rows take it, and the refusal of a teacher that sees no more."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data import views
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, negative_view, positive_view
from megatron_opdv.models.hub import load_prompt_builder
from tests.data.samples import check, noise


def sides(folder):
    """Return two sides of an image: half a tile and a tile, or else those of one token and of four."""
    processor = load_prompt_builder(folder).processor.image_processor
    if hasattr(processor, "max_image_size"):
        tile = processor.max_image_size["longest_edge"]
        return tile // 2, tile
    token = processor.patch_size * processor.merge_size
    return token, 4 * token


def assert_built_as_under(builder, size, folder, limits):
    """Check a sharp view of an image of `size` against a plain view under `limits`."""
    view = View("<image>Why?", (noise(*size),), sharp=True)
    wanted = load_prompt_builder(folder, limits).build(View(view.text, view.images))
    prompt = builder.build(view)
    assert prompt.token_ids.tolist() == wanted.token_ids.tolist()
    assert torch.equal(prompt.pixels["pixel_values"], wanted.pixels["pixel_values"])
    assert builder.length(view) == len(wanted.token_ids)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_sharp_view_has_twice_each_side_and_leaves_the_student_alone(tiny_model, family):
    folder = tiny_model(family)
    for side in sides(folder):
        builder = load_prompt_builder(folder, ImageLimits(side**2))
        plain = View("<image>Why?", (noise(10 * side, 7 * side),))
        before = builder.build(plain).token_ids.tolist()
        assert_built_as_under(builder, (10 * side, 7 * side), folder, ImageLimits(4 * side**2))
        assert builder.build(plain).token_ids.tolist() == before


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_small_file_is_not_enlarged_and_a_long_prompt_is_scaled_to_fit(tiny_model, family):
    folder = tiny_model(family)
    _, side = sides(folder)
    builder = load_prompt_builder(folder, ImageLimits(side**2))
    builder.sharpen(builder, max_pixels=16 * side**2)
    assert_built_as_under(builder, (side // 2, side // 2), folder, ImageLimits(side**2))

    large = View("<image>Why?", (noise(9 * side, 9 * side),), sharp=True)
    builder.sharpen(builder)
    limit = builder.length(large) - 1
    builder.sharpen(builder, target_length=limit)
    assert len(builder.build(large).token_ids) <= limit


def test_the_teacher_gets_tiles_although_the_student_does_not(tiny_model):
    folder = tiny_model("smolvlm")
    _, tile = sides(folder)
    builder = load_prompt_builder(folder, ImageLimits(splitting=False))
    assert_built_as_under(builder, (9 * tile, 9 * tile), folder, ImageLimits(4 * tile**2))


def test_by_default_only_rows_with_no_crop_are_sharp_and_so_are_their_negatives(data, monkeypatch):
    rows = open_rows(data({}, {"bbox": None, "teacher_images": "a.png"}, {"bbox": None}))
    boxed, cropped, bare = map(Sample, rows)
    for sample in boxed, cropped:
        assert positive_view("auto", sample) == positive_view("zoom", sample)
    positive = positive_view("auto", bare)
    assert positive.sharp and positive.images == bare.images
    monkeypatch.setitem(views.NEGATIVE_VIEWS, "plug-in", lambda view, _: View(view.text, view.images))
    for name in "mask", "blur", "prune", "plug-in":
        assert negative_view(name, bare, positive, 0, 1).sharp


def test_the_check_counts_the_views_and_zoom_still_needs_a_box(data, capsys):
    path = data({}, {"bbox": None}, {"bbox": None})
    assert check(path) == 0
    assert "sharp in 2 row(s), zoom in 1 row(s)" in capsys.readouterr().out
    assert check(path, "--positive-view=zoom") == 2
    assert "line 2: there is nothing to zoom in on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "fix"),
    [
        ({"where": [1, 2, 30, 40]}, "--column bbox=where"),
        ({"Bounding box": "1 2 30 40"}, "--column 'bbox=Bounding box'"),
        ({"crop_path": "a.png"}, "--column teacher_images=crop_path"),
        ({"left": 1, "top": 2, "right": 30, "bottom": 40}, "name them x1, y1, x2 and y2"),
        ({"region": "Europe", "date": "2024-01-02 10:30", "size": [120, 80]}, None),
    ],
)
def test_a_misnamed_box_column_does_not_make_a_sharp_run(data, capsys, columns, fix):
    path = data({"bbox": None, **columns})
    assert check(path) == (2 if fix else 0)
    if fix:
        assert fix in capsys.readouterr().err
    assert check(path, "--positive-view=sharp") == 0


def test_a_misnamed_box_column_is_found_in_parquet(data, tmp_path, capsys):
    record = {"image": "a.png", "problem": "Why?", "bboxes": [[1, 2, 30, 40]]}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert check(tmp_path / "a.parquet") == 2
    assert "--column bbox=bboxes" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_teacher_that_sees_no_more_is_refused_with_a_fix_that_works(
    data, tiny_model, tmp_path, capsys, family
):
    folder = tiny_model(family)
    _, side = sides(folder)
    side *= 2 if family == "smolvlm" else 10
    noise(side, side).save(tmp_path / "large.png")
    flags = data({"bbox": None, "images": "large.png"}), "--hf-model", folder, f"--max-pixels={side**2}"
    assert check(*flags) == 2
    refusal = capsys.readouterr().err
    assert "nothing to teach" in refusal
    limit = refusal.split("--max-pixels ")[1].split(";")[0]
    assert check(*flags, "--max-pixels", limit) == 0
    assert check(*flags, "--max-pixels", limit, "--teacher-max-pixels", limit) == 2
