"""`opdv tune`, from its source to its export."""

import json

import pytest

import megatron_opdv
from megatron_opdv.config.parser import read_config_file
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.gpu import has_fast_bf16
from megatron_opdv.run.found_crops import Crop
from megatron_opdv.tuning.recipe import RECIPE_FILE
from tests.data.samples import noise
from tests.processes import ROOT, Forked, lines

SHORT = "--train-iters=2", "--global-batch-size=2", "--max-response-length=4"


def read(path):
    return json.loads(path.read_text())


def test_it_trains_as_the_recipe_does_and_resumes_with_no_second_trial(write_source, tiny_model, tmp_path):
    source = write_source()
    flags = "--hf-model", tiny_model("smolvlm"), "--train-iters=2"
    command = "tune", source, "--output", tmp_path / "unused", "--save", tmp_path / "run", *flags
    output = Forked(*command, "--exit-interval=1").ends(1)
    assert "Tried `framed`" in output and "Tried `zoom`" in output and not (tmp_path / "run/hf").exists()
    output = Forked(*command).ends()
    assert "Tried" not in output and "points (95% interval" in output and "--method sft" in output
    assert not (tmp_path / "unused").exists()

    rows = "--data-path", source / "train.jsonl", "--valid-data-path", source / "test.jsonl"
    precision = ["--bf16"] if has_fast_bf16() else []
    by_hand = "--config", RECIPE_FILE, *precision, "--positive-view=framed", "--save", tmp_path / "by_hand"
    encoder = "--vision-encoder=trained", "--encoder-lr-scale=0.3", "--micro-batch-size=2"
    Forked("train", *by_hand, *encoder, *rows, *flags).ends()
    tuned, trained = (read(tmp_path / name / "config.json")["settings"] for name in ("run", "by_hand"))
    assert {name for name in tuned if tuned[name] != trained[name]} == {"config", "save"}
    megatron_opdv.export(tmp_path / "by_hand", tmp_path / "export")
    weights = (tmp_path / "export/model.safetensors").read_bytes()
    assert (tmp_path / "run/hf/model.safetensors").read_bytes() == weights

    result = read(tmp_path / "run/result.json")
    assert (result["accuracy_before"], result["rows"], result["teacher"]) == (0, 3, "framed")
    assert result["agreement_after"] is None and result["visual_tokens_after"] > 0
    assert [teacher["rows"] for teacher in read(tmp_path / "run/tune.json")["teachers"]] == [5, 5]


def test_images_and_a_prompt_are_enough(tiny_model, tmp_path):
    (tmp_path / "scans").mkdir()
    for index in range(6):
        noise(200, 150, index).save(tmp_path / f"scans/{index}.png")
    prompt = "What's the <b total? $(x)"
    flags = "--hf-model", tiny_model("qwen3_vl"), "--max-pixels=4096", "--held-out=0.3", "--lr=1e-2", *SHORT
    run = tmp_path / "run"
    output = Forked("tune", tmp_path / "scans", "--output", run, "--prompt", prompt, *flags).ends()

    for row in lines(run / "data/train.jsonl"):
        assert row["problem"] == f"<image>\n{prompt}" and not {"bbox", "answer"} & row.keys()
    result = read(run / "result.json")
    assert (
        result["teacher"] == "sharp"
        and result["accuracy_after"] is None
        and result["rows"] == result["agreement_rows"]
    )
    assert result["rows"] == len(lines(run / "data/test.jsonl"))
    assert result["visual_tokens_teacher"] > 3 * result["visual_tokens_after"]
    page = (run / "before_after.html").read_text()
    assert "data:image/jpeg" in page and "&lt;b total" in page
    for text in output, page, (run / "hf/README.md").read_text():
        assert "sharpest view" in text and "ccuracy" not in text and "--method sft" not in text

    image = run / "data" / lines(run / "data/test.jsonl")[0]["images"][0]
    assert json.loads(Forked("predict", "--hf-model", run / "hf", image).ends())["image"] == str(image)


def test_it_stops_where_the_teacher_sees_what_the_student_does(write_source, tiny_model, tmp_path):
    source = write_source(16)
    rows = [row | {"teacher_images": row["images"]} for row in lines(source / "train.jsonl")]
    rows[0] |= {"teacher_images": None, "bbox": None}  # its file holds no more than the student sees
    (source / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = "tune", source, "--output", tmp_path / "run", "--hf-model", tiny_model("qwen3_vl"), *SHORT
    output = Forked(*command).ends(1)
    assert "no teacher has anything to teach" in output and "on 16 of 16" in output
    assert "--method sft" in output and not (tmp_path / "run/metrics.jsonl").exists()
    Forked(*command, "--method=sft").ends()
    assert read(tmp_path / "run/result.json")["teacher"] is None


@pytest.mark.parametrize("crop", [None, Crop((9, 9, 40, 30), "grid", 1, 1)])
def test_crops_are_searched_where_a_sharper_image_shows_no_more(
    write_source, tiny_model, tmp_path, monkeypatch, crop
):
    def search_rows(model, prompts, rows, **options):
        return {row.index: crop for row in rows}

    planned = []
    monkeypatch.setattr("megatron_opdv.tuning.trial.search_rows", search_rows)
    monkeypatch.setattr("megatron_opdv.api.tuning.run_training", planned.append)
    arguments = write_source(bbox=None), tmp_path / "run"
    flags = {"hf_model": tiny_model("qwen3_vl"), "max_response_length": 4}
    if crop:
        megatron_opdv.tune(*arguments, **flags)
        assert planned[0].positive_view == "search"
    else:
        with pytest.raises(RunError, match=r"sharp: .* --max-pixels .*\n  search: no crop"):
            megatron_opdv.tune(*arguments, **flags)


def test_annotations_keep_their_labels_and_a_recipe_is_taken_as_it_is(tiny_model, tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(3):
        noise(64, 48, index).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"images/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [bolt]\n")
    run = tmp_path / "run"
    making = "--question", "Which part is it?", "--no-red-box", "--held-out=0.3"
    training = (
        "--recipe",
        ROOT / "examples/quickstart.yaml",
        "--hf-model",
        tiny_model("smolvlm"),
        "--epochs",
        "1",
    )
    output = Forked("tune", tmp_path / "data.yaml", "--output", run, *making, *training).ends()
    assert [row["answer"] for row in lines(run / "data/train.jsonl")] == ["bolt"] * 2
    settings = read(run / "config.json")["settings"]
    assert (settings["method"], settings["lr"], settings["train_iters"]) == ("opd-v", 4e-5, 1)
    assert "Tried" not in output and (run / "hf/config.json").exists()


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({"method": "opd-v"}, {"rollouts_per_prompt": 4, "train_iters": 24, "positive_view": "zoom"}),
        ({"lora_rank": 4}, {"lr": 5e-4, "method": read_config_file(RECIPE_FILE)["method"]}),
        ({"epochs": 1, "bf16": False, "positive_view": "repeat"}, {"epochs": 1, "positive_view": "repeat"}),
    ],
)
def test_the_users_flags_change_the_recipe(write_source, tiny_model, tmp_path, monkeypatch, flags, wanted):
    planned = []
    monkeypatch.setattr("megatron_opdv.api.tuning.run_training", planned.append)
    result = megatron_opdv.tune(
        write_source(), tmp_path / "run", hf_model=tiny_model("qwen3_vl"), dry_run=True, **flags
    )
    (settings,) = planned
    assert {name: getattr(settings, name) for name in wanted} == wanted and not result.finished
    assert settings.layout.bf16 == flags.get("bf16", has_fast_bf16())
    assert not (tmp_path / "run/tune.json").exists()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("elsewhere", {}, "has no train.jsonl"),
        ("my rows", {"prompt": "Why?"}, "--prompt has no effect"),
        ("my rows", {"data_path": "more.jsonl"}, "--data-path has no effect"),
        ("my rows", {"negative_view": "blur"}, "--negative-view has no effect"),
        ("my rows", {"method": "stf"}, "--method stf is unknown"),
    ],
)
def test_mistakes_show_before_anything_is_written(write_source, tiny_model, tmp_path, name, flags, message):
    write_source()
    with pytest.raises(UserError, match=message):
        megatron_opdv.tune(tmp_path / name, tmp_path / "run", hf_model=tiny_model("qwen3_vl"), **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_longer_run_is_exported_again_and_no_file_is_lost(write_source, tiny_model, tmp_path):
    run = tmp_path / "run"
    command = "tune", write_source(), "--output", run, "--hf-model", tiny_model("smolvlm"), *SHORT
    Forked(*command).ends()
    first = (run / "hf/model.safetensors").read_bytes()
    (run / "hf/notes.txt").write_text("mine")
    (run / "hf/README.md").write_text("my card")
    Forked(*command).ends()
    assert not (run / "hf.earlier_1").exists()
    (run / "tune.json").unlink()  # as in a run of an earlier release
    assert "Tried" not in Forked(*command, "--train-iters=4").ends()
    assert [(run / "hf" / name).read_text() for name in ("notes.txt", "README.md")] == ["mine", "my card"]
    assert (run / "hf/model.safetensors").read_bytes() != first
    assert (run / "hf.earlier_1/model.safetensors").read_bytes() == first
