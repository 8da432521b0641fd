"""`opdv predict` asks a model as its training did."""

import json

import pytest
from PIL import Image

import megatron_opdv
from megatron_opdv.errors import UserError
from megatron_opdv.inference.pictures import find_pictures, parse_box, with_red_box
from megatron_opdv.labelling.make import make_rows
from megatron_opdv.labelling.options import MakeOptions
from tests.data.samples import noise
from tests.inference.conftest import PROMPT
from tests.processes import Forked, lines


def responses(*arguments):
    """Run the command, which must print nothing but JSON, and return its responses."""
    output = Forked("predict", *arguments).ends()
    return [json.loads(line)["response"] for line in output.splitlines()]


def test_a_run_and_its_export_answer_as_in_validation(trained):
    run, export, images = trained("qwen3_vl")
    validated = [record["text"] for record in lines(run / "validation/step_000002.jsonl")]
    assert responses("--hf-model", export, *images) == validated
    assert responses(images[0], "--hf-model", run, *images[1:], "--prompt", PROMPT) == validated
    # Each default mattered.
    for flag in "--system-prompt=", "--max-pixels=9000", "--prompt=Other?":
        assert responses("--hf-model", export, *images, flag, "--max-response-length=6") != validated


def test_a_model_with_no_prompt_of_its_own_needs_one(tiny_model, trained):
    image = trained("qwen3_vl").images[0]
    assert "Give --prompt" in Forked("predict", "--hf-model", tiny_model("qwen3_vl"), image).ends(2)


def test_folders_and_pdfs_give_each_image_and_page(tmp_path):
    noise(40, 30).save(tmp_path / "a.pdf", save_all=True, append_images=[noise(30, 40)])
    noise(40, 30).save(tmp_path / "b.png")
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "._b.png").write_text("what macOS leaves")
    pictures = find_pictures([tmp_path])
    pdf = str(tmp_path / "a.pdf")
    origins = [{"image": pdf, "page": 1}, {"image": pdf, "page": 2}, {"image": str(tmp_path / "b.png")}]
    assert [picture.origin for picture in pictures] == origins
    assert [picture.load().width > picture.load().height for picture in pictures] == [True, False, True]


def test_the_box_is_the_one_that_data_make_draws(tmp_path):
    (tmp_path / "images").mkdir()
    image = noise(200, 100)
    image.save(tmp_path / "images/a.png")
    (tmp_path / "images/a.txt").write_text("0 0.5 0.5 0.25 0.5\n")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [bolt]\n")
    make_rows(MakeOptions(source=tmp_path / "data.yaml", output=tmp_path / "rows"))
    (row,) = lines(tmp_path / "rows/train.jsonl")
    made = Image.open(tmp_path / "rows" / row["images"][0]).tobytes()
    assert with_red_box(image, parse_box("75,25,125,75"), "a.png").tobytes() == made != image.tobytes()


@pytest.mark.parametrize(
    ("images", "flags", "message"),
    [
        (["gone.png"], {}, "gone.png"),
        ([], {}, "at least one image"),
        (["a.png"], {"box": "1,2,3"}, "--box must be X1,Y1,X2,Y2"),
        (["a.png"], {"box": (9, 2, 3, 4)}, "--box must be X1,Y1,X2,Y2"),
        (["a.png"], {"promt": "?"}, "Did you mean --prompt"),
    ],
)
def test_mistakes_show_before_a_model_is_looked_for(images, flags, message):
    with pytest.raises(UserError, match=message):
        megatron_opdv.predict("no model", images, **flags)
