"""Training on rows with no box, from a teacher that sees them at a higher resolution."""

from dataclasses import replace

import pytest

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.plan import plan_dry_run
from tests.data.samples import noise, write_jsonl
from tests.data.test_sharpness import sides
from tests.processes import Forked, lines
from tests.rollout.conftest import fake_server  # noqa: F401
from tests.rollout.fake_server import CHAT, view_of


def write_large_rows(folder, name, *changes):
    """Write a row with a large image and no box for each of `changes`, and return their file."""
    records = []
    for index, change in enumerate(changes):
        noise(300, 200 + 20 * index, seed=index).save(folder / f"{index}.png")
        records.append({"images": [f"{index}.png"], "problem": "What?"} | change)
    return write_jsonl(folder / name, records)


def losses(run):
    """Return the loss of each of a run's steps."""
    return [record["loss"] for record in lines(run / "metrics.jsonl")]


@pytest.mark.parametrize(("family", "method"), [("smolvlm", "seq-kd"), ("qwen3_vl", "opd-v")])
def test_sharp_trains_as_the_whole_file_does_as_a_crop_under_four_times_the_pixels(
    flags, tiny_model, tmp_path, family, method
):
    model = tiny_model(family)
    pixels = sides(model)[1] ** 2
    common = f"--hf-model={model} --method={method} --max-pixels={pixels} --train-iters=2".split()
    bare = write_large_rows(tmp_path, "bare.jsonl", {}, {})
    crops = {"teacher_images": "0.png"}, {"teacher_images": "1.png"}
    whole = write_large_rows(tmp_path, "whole.jsonl", *crops)
    Forked("train", *flags(tmp_path / "sharp", *common, "--data-path", bare)).ends()
    by_hand = "--data-path", whole, f"--teacher-max-pixels={4 * pixels}"
    Forked("train", *flags(tmp_path / "by_hand", *common, *by_hand)).ends()
    assert losses(tmp_path / "sharp") == pytest.approx(losses(tmp_path / "by_hand"), rel=1e-6)
    assert min(losses(tmp_path / "sharp")) > 0


@pytest.mark.slow
def test_crops_and_sharp_views_with_tiles_of_two_sizes_share_a_step(flags, tiny_model, tmp_path):
    model = tiny_model("smolvlm")
    path = write_large_rows(tmp_path, "rows.jsonl", {}, {"bbox": [2, 3, 90, 70]})
    more = f"--hf-model={model} --max-pixels={sides(model)[0] ** 2} --feature-cache-mb=0 --train-iters=2"
    Forked("train", *flags(tmp_path / "run", *more.split(), "--data-path", path)).ends()
    assert losses(tmp_path / "run")[0] > 0


@pytest.mark.slow
def test_a_server_gets_only_the_students_resolution_while_the_teacher_glances_at_its_own(
    flags,
    fake_server,  # noqa: F811
    tmp_path,
):
    server = fake_server()
    path = write_large_rows(tmp_path, "rows.jsonl", {}, {})
    more = f"--hf-model={server.model.folder} --rollout-url={server.url} --max-logprob-gap=99 --train-iters=2"
    views = "--method=blink-opd", "--max-pixels=4096"
    Forked("train", *flags(tmp_path / "run", *more.split(), *views, "--data-path", path)).ends()
    sent = [view_of(body).images[0] for body in server.bodies(CHAT)]
    assert sent and all(image.width * image.height <= 4096 for image in sent)
    assert min(losses(tmp_path / "run")) > 0


def test_a_run_that_took_zoom_goes_on_skipping_its_rows_with_no_box(flags, tmp_path):
    path = write_large_rows(tmp_path, "rows.jsonl", {}, {"bbox": [2, 3, 90, 70]})
    command = flags(tmp_path / "run", "--data-path", path, "--max-pixels=4096", "--on-bad-row=skip")
    assert not plan_dry_run(parse_settings([*command, "--dry-run"])).data.schedule.checked.faults
    Forked("train", *command, "--positive-view=zoom", "--train-iters=1", "--lr-warmup-iters=0").ends()
    plan = plan_dry_run(parse_settings([*command, "--dry-run"]))
    assert plan.resumes and list(plan.data.schedule.checked.faults) == [0]


def test_the_planner_refuses_a_teacher_that_sees_no_more_and_counts_one_that_does(flags, tmp_path):
    path = write_large_rows(tmp_path, "rows.jsonl", {}, {})
    command = flags(tmp_path / "run", "--data-path", path, "--dry-run")
    with pytest.raises(UserError, match="nothing to teach"):
        plan_dry_run(parse_settings([*command, "--max-pixels=250000"]))
    limits = "--max-pixels=1024", "--teacher-max-pixels=250000"
    workload = plan_dry_run(parse_settings([*command, *limits])).workload
    assert workload.longest_sharp_prompt > 4 * workload.longest_prompt
    with_teacher = footprint.estimate(workload, 0)
    without = footprint.estimate(replace(workload, longest_sharp_prompt=0), 0)
    assert with_teacher["sampler"] > without["sampler"]
    assert with_teacher["activations"] >= without["activations"]
