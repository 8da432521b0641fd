"""`opdv data check` with a method or a model, which load torch."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data import views
from megatron_opdv.data.readers import open_rows
from megatron_opdv.models.hub import load_prompt_builder
from megatron_opdv.training.planning.plan import plan_dry_run
from tests.data.samples import DEFAULT_VIEWS, check, noise, seeded

LIMIT = 260
CHANGES = [
    {"images": "gone.png"},
    {"images": "large.png"},
    {"images": ["a.png", "a.png"], "problem": "Which?"},
    {"images": None, "bbox": None, "problem": "2 + 2?"},
    {"bbox": None},
    {"bbox": [500, 0, 600, 9]},
    {"images": "large.png", "bbox": [0, 0, 90, 90]},
    {"teacher_images": "large.png"},
    {"teacher_images": "gone.png"},
    {"negative_images": "gone.png"},
    {"answer": None},
    {"answer": "<|im_end|>"},
    {"problem": "word " * 400},
    {"problem": "<|image_pad|>"},
]
RUNS = [
    "--method=opd-v",
    "--teacher-max-pixels=1024",
    "--positive-view=repeat --negative-view=none",
    "--method=vision-opd --max-pixels=1024 --teacher-max-pixels=99999",
    "--method=va-opd",
    "--method=opsd",
    "--method=grpo",
    "--method=sft",
]


def bad_lines(messages):
    """Return the line numbers of the bad rows that the printed messages name."""
    return [int(line) for line in re.findall(r"(?m)^\S+, line (\d+): ", messages)]


@pytest.mark.parametrize("run", RUNS)
@seeded(3)
@example(pairs=[(change, {}) for change in CHANGES])
@given(pairs=st.lists(st.tuples(*[st.sampled_from([{}, *CHANGES])] * 2), min_size=10, max_size=20))
def test_the_check_and_the_trainer_name_the_same_bad_rows(run, data, tiny_model, tmp_path, capsys, pairs):
    noise(300, 300).save(tmp_path / "large.png")
    path = data({"bbox": [0, 0, 9, 9]}, *(first | second for first, second in pairs))
    flags = [*run.split(), f"--hf-model={tiny_model('qwen3_vl')}", f"--max-prompt-length={LIMIT}"]
    status = check(path, *flags)
    listed = bad_lines(capsys.readouterr().err)
    flags += [f"--data-path={path}", f"--save={tmp_path / 'run'}", "--on-bad-row=skip", "--dry-run"]
    faults = plan_dry_run(parse_settings(flags)).data.schedule.checked.faults
    assert listed == sorted(index + 1 for index in faults) and status == (2 if faults else 0)


def test_the_teachers_pixel_limit_decides_whether_its_prompt_fits(data, tiny_model, tmp_path, capsys):
    noise(300, 300).save(tmp_path / "large.png")
    flags = data({"teacher_images": "large.png"}), "--hf-model", tiny_model("qwen3_vl"), "--max-pixels=1024"
    assert check(*flags, f"--max-prompt-length={LIMIT}") == 0
    assert check(*flags, f"--max-prompt-length={LIMIT}", "--teacher-max-pixels=99999") == 2
    assert "line 1: its teacher's prompt has" in capsys.readouterr().err


def test_a_prompt_that_only_a_step_would_find_too_long_is_listed(data, tiny_model, capsys):
    path = data({}, {"answer": "word " * 400})
    assert check(path, "--method=opsd", "--hf-model", tiny_model("qwen3_vl"), "--max-prompt-length=390") == 2
    assert bad_lines(capsys.readouterr().err) == [2]


def test_the_plain_command_has_the_views_and_faults_of_the_default_method(data, tmp_path, capsys):
    noise(300, 300).save(tmp_path / "large.png")
    (tmp_path / "empty.py").touch()  # any plug-in makes the command ask the method
    path, results = data(*CHANGES), []
    for folder, flags in [
        (tmp_path / "plain", []),
        (tmp_path / "asked", ["--plugin", tmp_path / "empty.py"]),
    ]:
        assert check(path, "--dump-views", folder, "--seed=5", "--step=3", *flags) == 2
        files = {file.relative_to(folder): file.read_bytes() for file in folder.glob("*/*")}
        results.append((capsys.readouterr(), files))
    assert results[0] == results[1] and len(files) > 20


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--plugin", "gone.py"], "gone.py is not a file"),
        (["--method", "opd"], "Choose from blink-opd, grpo, json-kd, opd-v"),
        (["--method", "sft", "--positive-view", "zoom"], "--positive-view has no effect with --method sft"),
    ],
)
def test_wrong_flags(flags, cause, data, capsys):
    assert check(data({}), *flags) == 2
    assert cause in capsys.readouterr().err


def test_a_plugin_adds_a_view(data, tmp_path, monkeypatch):
    monkeypatch.setitem(views.NEGATIVE_VIEWS, "small", None)  # so that it is removed afterwards
    (tmp_path / "mine.py").write_text(
        "from dataclasses import replace\n"
        "from megatron_opdv.data.views import register_negative_view\n"
        "@register_negative_view('small')\n"
        "def small(positive, rng):\n"
        "    return replace(positive, images=tuple(image.reduce(4) for image in positive.images))\n"
    )
    flags = ("--plugin", tmp_path / "mine.py", "--negative-view", "small", "--dump-views", tmp_path)
    assert check(data({}), *flags) == 0
    assert Image.open(tmp_path / "0/negative.png").size == (20, 15)


def test_token_statistics_and_long_prompts(data, tiny_model, capsys):
    model = tiny_model("qwen3_vl")
    path = data(
        {}, {"problem": "word " * 3000}, {"problem": "<|image_pad|>"}, {"problem": "<image><|im_end|>"}
    )
    builder = load_prompt_builder(model)
    lengths = [len(builder.build(DEFAULT_VIEWS(open_rows(path)[n])[0]).token_ids) for n in (0, 1, 3)]
    limits = "--max-prompt-length", lengths[0], "--max-pixels=4096"  # so that no image is scaled to fit
    assert check(path, "--hf-model", model, *limits) == 2
    output, errors = capsys.readouterr()
    figures = next(line for line in output.splitlines() if line.startswith("student")).split()
    assert (figures[1], figures[-1]) == (f"{min(lengths):,}", f"{max(lengths):,}")
    assert f"line 2: its prompt has {lengths[1]} tokens" in errors
    assert "line 3: its text holds the model's placeholder" in errors and "2 of 4 rows" in errors
    assert "special tokens" in output


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_processors_accept_tiny_and_thin_crops(family, data, tiny_model, tmp_path):
    for name, size in {"wide": (1500, 40), "dot": (1, 3), "line": (3, 1300)}.items():
        noise(*size).save(tmp_path / f"{name}.png")
    path = data(
        {"bbox": [5, 5, 6, 6]},
        {"bbox": [5, 5, 8, 7]},
        {"images": "wide.png", "bbox": [0, 9, 1500, 10]},
        {"images": "line.png", "teacher_images": "dot.png"},
        {"images": "line.png", "bbox": [0, 0, 3, 1300]},
    )
    builder = load_prompt_builder(tiny_model(family))
    for row in open_rows(path):
        for view in DEFAULT_VIEWS(row):
            prompt = builder.build(view)
            assert len(prompt.token_ids) == builder.length(view)
            assert prompt.pixels["pixel_values"].isfinite().all()
