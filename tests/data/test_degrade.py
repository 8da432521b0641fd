"""--student-view degrade: the recipe's shares and sizes, and the prompts that come of it."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from megatron_opdv.config.settings import Settings
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.degrade import degraded
from megatron_opdv.data.types import Row
from megatron_opdv.data.views import Sample, original_view, student_view
from megatron_opdv.models.hub import load_prompt_builder
from tests.data.samples import check, encoded, noise, seeded

PHOTO = noise(200, 100)


def degraded_and_original(prompts=None, image=PHOTO, seed=1, step=1, index=0):
    """Return the student's degraded view of a row with this image, and the original view."""
    settings = Settings.without_run(student_view="degrade", seed=seed)
    sample = Sample(Row(index, "here", "<image>?", (encoded(image),)))
    return student_view(settings, prompts, sample, step), original_view(sample)


def test_the_shares_and_sizes_are_those_of_the_recipe():
    kinds, before = Counter(), PHOTO.tobytes()
    for seed in range(1000):
        got = degraded(PHOTO, random.Random(seed))
        scale, pixels = got.width / 200, np.asarray(got)
        same = (pixels == np.asarray(PHOTO.resize(got.size))).all(-1)
        if got == PHOTO:
            kinds["unchanged"] += 1
        elif scale == 1:
            kinds["on black"] += 1
            assert 0.39**2 < pixels.any(-1).mean() < 0.81**2
        elif same.mean() < 0.5 and sliding_window_view(same, (12, 12)).all((2, 3)).any():  # a sharp patch
            kinds["mixed"] += 1
            assert 0.4 <= scale <= 0.6 and 0.14 < same.mean() < 0.37
            assert pixels[~same].std() < pixels[same].std()
        else:
            kinds["scaled"] += 1
            assert 0.3 <= scale <= 0.6 and abs(got.height - 100 * scale) <= 1
    assert kinds == pytest.approx({"unchanged": 100, "on black": 300, "mixed": 300, "scaled": 300}, abs=40)
    assert PHOTO.tobytes() == before


def test_the_view_depends_on_seed_step_and_row_alone():
    for name in ("seed", "step", "index"):
        drawn = [degraded_and_original(**{name: value})[0] for value in range(6)]
        assert drawn == [degraded_and_original(**{name: value})[0] for value in range(6)]
        assert len({each.images[0].tobytes() for each in drawn}) >= 4


def test_a_degraded_prompt_is_never_longer_than_the_clean_one(tiny_model, family):
    prompts = load_prompt_builder(tiny_model(family))

    @seeded(60)
    @given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 99))
    def holds(width, height, step):
        worse, clean = degraded_and_original(prompts, noise(width, height), step=step)
        assert len(prompts.build(worse).token_ids) <= len(prompts.build(clean).token_ids)

    holds()


def test_scales_start_from_the_size_that_the_model_sees(tiny_model, family):
    prompts = load_prompt_builder(tiny_model(family), ImageLimits(max_pixels=32 * 32))
    widths = {
        degraded_and_original(prompts, noise(320, 320), step=step)[0].images[0].width for step in range(20)
    } - {320}
    assert widths and min(widths) >= 0.3 * 32 and max(widths) <= 0.6 * 32


@pytest.mark.parametrize("method", ["opd-v", "vision-opd"])
def test_data_check_needs_no_box_and_shows_the_view(data, tmp_path, method):
    path, more = data({"bbox": None}), ["--method", method, "--dump-views", tmp_path / "views"]
    assert check(path, *more, "--positive-view=zoom") == 2
    assert check(path, *more, "--student-view=degrade", "--seed=1", "--step=2") == 0
    worse, clean = degraded_and_original(image=noise(120, 80), step=2)
    got = [Image.open(tmp_path / f"views/0/{name}.png").tobytes() for name in ("student", "positive")]
    assert got == [worse.images[0].tobytes(), clean.images[0].tobytes()] and got[0] != got[1]
    assert check(path, "--student-view=degrade", "--method=sft") == 2
