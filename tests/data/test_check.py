import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from megatron_opdv.bench.data import main as bench
from megatron_opdv.cli import main
from megatron_opdv.data import views
from megatron_opdv.data.check import check_rows
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.survey import ViewChoice
from megatron_opdv.data.views import Sample, negative_view, positive_view
from tests.data.samples import encoded, noise, write_jsonl

GOOD = {"images": ["a.png"], "problem": "<image>\nWhy?", "bbox": [10, 20, 50, 50], "answer": "A"}


@pytest.fixture
def data(tmp_path):
    noise(120, 80).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(encoded(noise(120, 80))[:999])
    return lambda *changes: write_jsonl(tmp_path / "a.jsonl", [GOOD | change for change in changes])


def check(*arguments):
    return main(["data", "check", *map(str, arguments)])


def test_the_cheap_check_finds_what_the_method_needs_and_decodes_nothing(data):
    kinds = [
        {"images": "cut.png"},
        {"images": "gone.png"},
        {"bbox": [500, 0, 600, 9]},
        {"bbox": None},
        {"answer": None},
        {"teacher_images": "gone.png"},
        {"negative_images": "gone.png"},
        {"problem": None},
        {"teacher_images": "a.png", "bbox": [500, 0, 600, 9]},
        {"images": None, "bbox": None, "problem": "2 + 2?"},
    ]
    rows = open_rows(data(*kinds * 120))
    for zoom, answer, bad in [(True, False, {1, 2, 3, 5, 6, 7}), (False, True, {1, 4, 6, 7})]:
        faults = check_rows(rows, needs_zoom=zoom, needs_answer=answer)
        assert [fault.index for fault in faults] == [n for n in range(1200) if n % 10 in bad]
        assert all(fault.message.startswith(f"{rows.path}, line {fault.index + 1}: ") for fault in faults)


def test_every_fault_is_listed_and_the_good_rows_are_still_dumped(data, tmp_path, capsys):
    path = data({"images": "cut.png"}, {}, {"bbox": [0.1, 0.1, 0.5, 0.5]})
    assert check(path, "--dump-views", tmp_path / "views") == 2
    first, second, last = capsys.readouterr().err.splitlines()
    assert first.startswith(f"{path}, line 1: image") and "cut short" in first
    assert second.startswith(f"{path}, line 3: bbox") and last.startswith("error: 2 of 3 rows")
    assert [folder.name for folder in (tmp_path / "views").iterdir()] == ["1"]


def test_dumped_views_are_those_of_the_first_step(data, tmp_path):
    path, folder = data({}, {}), tmp_path / "views"
    assert check(path, "--dump-views", folder) == 0
    sample = Sample(open_rows(path)[1])
    positive = positive_view("zoom", sample)
    expected = {
        "student.png": noise(120, 80),
        "positive.png": noise(120, 80).crop((10, 20, 50, 50)).resize((80, 60), Image.Resampling.LANCZOS),
        "negative.png": negative_view("mask", sample, positive, seed=1234, step=1).images[0],
    }
    assert {file.name: Image.open(file).copy() for file in (folder / "1").iterdir()} == expected
    assert check(path, "--dump-views", folder, "--positive-view", "repeat", "--negative-view", "none") == 0
    assert {file.name for file in (folder / "1").iterdir()} == {
        "student.png",
        "positive.png",
        "positive_1.png",
    }


def test_a_plugin_adds_a_view(data, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "NEGATIVE_VIEWS", {})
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


def test_the_demo_is_clean_data(tmp_path, capsys):
    assert main(["data", "demo", str(tmp_path), "--seed", "3"]) == 0
    assert check(tmp_path / "test.jsonl") == 0
    assert "note:" not in capsys.readouterr().out


def test_the_contact_sheet_shows_the_views(data, tmp_path):
    image = Image.new("RGB", (120, 120), (0, 0, 255))
    image.paste((255, 0, 0), (0, 0, 60, 60))
    path = data({"bbox": [0, 0, 60, 60], "problem": "颜色?"}, {"images": "gone.png"})
    image.save(tmp_path / "a.png")
    assert check(path, "--contact-sheet", tmp_path / "new/sheet.png") == 2
    sheet = np.asarray(Image.open(tmp_path / "new/sheet.png"))
    red, blue = ((sheet == colour).all(axis=2).sum() for colour in [(255, 0, 0), (0, 0, 255)])
    assert red / blue == pytest.approx((1 / 4 + 1 + 2 / 3) / (3 / 4), rel=0.05)


def test_notes_point_at_what_is_legal_but_suspicious(data, tmp_path, capsys):
    Image.new("L", (1600, 1100)).save(tmp_path / "large.png")
    text_only = {"images": None, "bbox": None, "problem": "Why?", "imgs": "a.png"}
    path = data(
        text_only, {"bbox": [50, 50, 10, 20]}, {"bbox": [9, 9, 200, 50]}, *[{"images": "large.png"}] * 10
    )
    assert check(path) == 0
    output = capsys.readouterr().out
    for part in ("1 row has no image", "corners swapped", "partly outside", "xyxy-1000?", "ignored: 'imgs'"):
        assert part in output
    assert check(data({})) == 0 and "note:" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--negative-view", "msk"], "choose one of mask, blur"),
        (["--plugin", "gone.py"], "gone.py is not a file"),
        (["--max-pixels", "99"], "without --hf-model"),
        (["--contact-sheet", "sheet"], "must end in .png"),
        (["--dump-views", "a.png"], "cannot write"),
    ],
)
def test_wrong_flags(flags, cause, data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check(data({}), *flags) == 2
    assert cause in capsys.readouterr().err


def test_token_statistics_and_long_prompts(data, tiny_model, capsys):
    model = tiny_model("qwen3_vl")
    path = data(
        {}, {"problem": "word " * 3000}, {"problem": "<|image_pad|>"}, {"problem": "<image><|im_end|>"}
    )
    builder = PromptBuilder(model)
    lengths = [len(builder.build(ViewChoice().build(open_rows(path)[n])[0]).token_ids) for n in (0, 1, 3)]
    assert check(path, "--hf-model", model, "--max-prompt-length", lengths[0]) == 2
    output, errors = capsys.readouterr()
    figures = next(line for line in output.splitlines() if line.startswith("student")).split()
    assert (figures[1], figures[-1]) == (f"{min(lengths):,}", f"{max(lengths):,}")
    assert f"line 2: the student prompt has {lengths[1]:,} tokens" in errors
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
    builder = PromptBuilder(tiny_model(family))
    for row in open_rows(path):
        for view in ViewChoice().build(row):
            prompt = builder.build(view)
            assert len(prompt.token_ids) == builder.length(view)
            assert prompt.pixels["pixel_values"].isfinite().all()


def test_checking_imports_no_torch_and_survives_an_ascii_terminal(data):
    code = "import sys; from megatron_opdv.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "data", "check", data({"备注": 1})]
    result = subprocess.run(command, capture_output=True, text=True, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "\\u5907\\u6ce8" in result.stdout


def test_the_benchmark_runs(capsys):
    bench(["--rows", "50", "--formats", "csv"])
    name, rows, *figures = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, rows, len(figures)) == ("csv", "50", 8) and float(figures[-1]) > 0
