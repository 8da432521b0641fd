"""Images are scaled to fit the prompt limit and the GPU. Where that is not enough, the planner advises."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from megatron_opdv.checkpoint.export import export
from megatron_opdv.checkpoint.folders import MANIFEST
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import UserError
from megatron_opdv.run.image_scaling import SCALED_TO
from megatron_opdv.training.planning import budget, footprint
from megatron_opdv.training.planning.footprint import GIB, RESERVED, USABLE
from megatron_opdv.training.planning.plan import plan_dry_run
from tests.data.samples import check, noise, write_jsonl
from tests.models.families.backbones import true_config
from tests.processes import Forked

README_FLAGS = "--bf16", "--recompute-as-needed", "--lora-rank=16"
ROW = {"images": ["photo.png"], "problem": "What is it?", "bbox": [10, 10, 40, 40]}


def planned(*flags):
    """The plan of a dry run with these flags."""
    return plan_dry_run(parse_settings([*map(str, flags), "--dry-run"]))


def check_dry_run(plan):
    budget.check_dry_run(plan.workload, plan.data)


@pytest.fixture(scope="module")
def true_size(tiny_model, tmp_path_factory):
    """true_size(name, size) are the flags of a run of a real backbone, with no weights, on one photo."""

    def make(name, size):
        folder = tmp_path_factory.mktemp("true_size")
        model = shutil.copytree(
            tiny_model("qwen3_vl"), folder / "model", ignore=shutil.ignore_patterns("*.safetensors")
        )
        true_config(name).save_pretrained(model)
        processor = AutoProcessor.from_pretrained(model)
        processor.image_processor.patch_size = 16
        processor.image_processor.size = {"shortest_edge": 65536, "longest_edge": 16777216}
        processor.save_pretrained(model)
        Image.new("1", size).save(folder / "photo.png")
        rows = write_jsonl(folder / "rows.jsonl", [ROW])
        return f"--hf-model={model}", f"--data-path={rows}", f"--save={folder / 'run'}"

    return make


def test_the_readmes_command_takes_a_phones_photo(true_size, caplog):
    flags = *true_size("Qwen3-VL-4B", (4032, 3024)), *README_FLAGS, "--gpu-memory-gb=24"
    plan = planned(*flags)
    check_dry_run(plan)
    assert 7000 < plan.data.longest_prompt <= 8192
    assert "scaled down in 1 row(s)" in caplog.text and f"{plan.settings.max_pixels:,} pixels" in caplog.text
    with pytest.raises(UserError, match=r"its prompt has 11\d\d\d tokens.* lower --max-pixels"):
        planned(*flags, "--max-pixels=16777216")


def test_a_smaller_gpu_gets_smaller_images_and_small_images_stay(true_size, caplog):
    flags = *true_size("Qwen3-VL-4B", (4032, 3024)), *README_FLAGS
    roomy = planned(*flags)
    too_small = (
        footprint.peak(footprint.estimate(roomy.workload, 0, free_memory=0)) + RESERVED
    ) / USABLE / GIB - 0.5
    plan = planned(*flags, f"--gpu-memory-gb={too_small}")
    check_dry_run(plan)
    assert 2048 < plan.data.longest_prompt < roomy.data.longest_prompt and "fits this GPU" in caplog.text
    caplog.clear()
    plan = planned(*true_size("Qwen3-VL-4B", (1600, 1200)), *README_FLAGS, "--gpu-memory-gb=12")
    assert plan.settings.max_pixels is None and "scaled" not in caplog.text


@pytest.mark.parametrize(
    ("size", "response", "sizes_named"),
    [
        ((4032, 3024), 1024, r"--max-tokens-per-pack \d+ --max-pixels \d+"),
        ((2048, 1664), 256, r"--max-tokens-per-pack \d+$"),
    ],
)
def test_the_8b_fits_24_gb_with_the_sizes_that_the_planner_names(true_size, size, response, sizes_named):
    flags = *true_size("Qwen3-VL-8B", size), "--gpu-memory-gb=24", f"--max-response-length={response}"
    with pytest.raises(UserError) as refusal:
        check_dry_run(planned(*flags))
    advice = re.search(r"It fits with (.*)\.", str(refusal.value))[1]
    print(advice)
    assert re.search(sizes_named, advice)
    check_dry_run(planned(*flags, *advice.split()))


@pytest.fixture(scope="module")
def scaled_run(flags, tmp_path_factory):
    """One step on a row whose photo is too large for its prompt limit: the run's folder and its flags."""
    folder = tmp_path_factory.mktemp("scaled")
    noise(200, 150).save(folder / "photo.png")
    rows = write_jsonl(folder / "rows.jsonl", [ROW | {"answer": "a"}])
    command = flags(folder / "run", f"--data-path={rows}", "--global-batch-size=1", "--train-iters=1")
    assert "Images are scaled down in 1 row(s)" in Forked("train", *command, "--max-prompt-length=80").ends()
    return folder / "run", command


def test_the_export_resizes_as_training_did(scaled_run, tmp_path):
    run, command = scaled_run
    data = planned(*command, "--max-prompt-length=80").data
    view = original_view(Sample(data.schedule.checked.rows[0]))
    trained = data.prompts.build(view)
    export(run, tmp_path / "hf")
    exported = AutoProcessor.from_pretrained(tmp_path / "hf")(
        text=[data.prompts._render(view)], images=[list(view.images)], return_tensors="pt"
    )
    assert len(trained.token_ids) <= 80
    assert torch.equal(exported["input_ids"][0], trained.token_ids)
    assert torch.equal(exported["pixel_values"], trained.pixels["pixel_values"])


def test_a_resumed_run_keeps_its_size_and_an_older_run_stays_unscaled(scaled_run, tmp_path):
    run, command = scaled_run
    stored = json.loads((run / "config.json").read_text())["settings"]["max_pixels"]
    assert stored and planned(*command, "--max-prompt-length=500").settings.max_pixels == stored
    assert planned(*command, f"--save={tmp_path / 'new'}").settings.max_pixels is None

    older = shutil.copytree(run, tmp_path / "older")
    (path,) = older.glob(f"iter_*/{MANIFEST}")
    manifest = json.loads(path.read_text())
    del manifest["identity"][SCALED_TO]
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="above --max-prompt-length 80"):
        planned(*command, f"--save={older}", "--max-prompt-length=80")


def test_only_the_rows_that_need_it_are_scaled_and_the_check_says_which(flags, tiny_model, tmp_path, capsys):
    noise(200, 150).save(tmp_path / "photo.png")
    rows = write_jsonl(tmp_path / "rows.jsonl", [ROW, ROW | {"images": ["photo.png"] * 4}])
    command = flags(tmp_path / "run", f"--data-path={rows}")
    whole = planned(*command).data.schedule.checked.lengths
    scaled = planned(*command, "--max-prompt-length=150").data.schedule.checked.lengths
    assert scaled[0] == whole[0] and scaled[1] <= 150 < whole[1]
    assert check(rows, "--hf-model", tiny_model("qwen3_vl", True), "--max-prompt-length=150") == 0
    assert re.search(r"1 row has images .* scales down to fit \(first: .*line 2\)", capsys.readouterr().out)
