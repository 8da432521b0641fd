"""Which crops the search tries, and which it keeps."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.types import TextLine, View
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.training.search import candidates, finder
from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs
from tests.data.samples import noise, write_jsonl


def holds(box, inner):
    """Return whether `inner` lies within `box`."""
    return box[0] <= inner[0] and box[1] <= inner[1] and box[2] >= inner[2] and box[3] >= inner[3]


def test_the_text_layer_gives_the_asked_line_with_its_value():
    lines = [TextLine(f"the item {index}", (10, 40 * index, 90, 40 * index + 10)) for index in range(20)]
    lines += [TextLine("TOTAL:", (10, 900, 60, 910)), TextLine("12.50", (300, 900, 340, 910))]
    best = candidates.text_layer_crops(lines, "What is the total?", "3")
    assert any(holds(box, (10, 900, 340, 910)) and box[1] > 880 for _, box in best[:2])
    assert not candidates.text_layer_crops(lines, "Why?", "No")


def test_bands_hold_every_line_of_a_page_and_a_blank_one_has_none():
    page = Image.new("RGB", (600, 1500), "white")
    assert not candidates.line_bands(page)
    draw = ImageDraw.Draw(page)
    lines = []
    for top in range(50, 1400, 110):
        draw.text((80, top), "Milk and bread 12.50", "black", font_size=30)
        lines.append(draw.textbbox((80, top), "Milk and bread 12.50", font_size=30))
    bands = candidates.line_bands(page)
    assert len(bands) == candidates.MAX_TEXT_CROPS
    assert all(any(holds(box, line) for _, box in bands) for line in lines)


def test_a_grounded_box_is_scaled_to_the_image_and_a_senseless_one_is_dropped():
    def crops(response):
        return candidates.usable(candidates.grounded_crops(response, (2000, 500), 1000), (2000, 500))

    assert crops('```json\n[{"bbox_2d": [100, 200, 200, 400]}]') == [("grounding", (180, 90, 420, 210))]
    assert crops("I see none.") == crops("[0, 0, 1000, 1000]") == crops("[500, 500, 100, 100]") == []


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_kept_crop_is_the_best_by_whole_forward_passes_and_scipy(
    tiny_model, tmp_path, monkeypatch, family
):
    image = noise(90, 60).resize((180, 120))
    image.save(tmp_path / "a.png")
    (row,) = open_rows(write_jsonl(tmp_path / "a.jsonl", [{"images": "a.png", "problem": "What?"}]))
    source = find_model(tiny_model(family))
    prompts = load_prompt_builder(source.folder, ImageLimits(4096))
    plain = load_plain_model(source)

    def probabilities(shown, response):
        prompt = prompts.build(View(row.problem, (shown,)))
        whole = type(prompt)(
            prompt.view, torch.cat([prompt.token_ids, torch.tensor(response)]), prompt.pixels
        )
        with torch.no_grad():
            logits = plain(**model_inputs(plain, whole)).logits[0, -len(response) - 1 : -1]
        return logits.double().softmax(-1).numpy()

    monkeypatch.setattr(finder, "ANSWER_TOKENS", 1)
    logits = probabilities(image, [0])[0]
    logits[list(source.banned_ids)] = 0
    response = [int(logits.argmax())]
    full = probabilities(image, response)[0]
    scores = {}
    for _, box in candidates.usable(candidates.grid_cells(image.size), image.size):
        cut = image.crop(box)
        on_crop = probabilities(cut.resize((2 * cut.width, 2 * cut.height), Image.LANCZOS), response)[0]
        erased = image.copy()
        erased.paste(tuple(np.asarray(cut).mean((0, 1)).round().astype(int).tolist()), box)
        on_erased = probabilities(erased, response)[0]
        if entropy(on_crop) < entropy(full):
            gained = jensenshannon(full, on_crop) ** 2 + entropy(full) - entropy(on_crop)
            scores[box] = gained - jensenshannon(full, on_erased) ** 2

    monkeypatch.setattr(candidates, "line_bands", lambda image: [])
    monkeypatch.setattr(finder, "_FINALISTS", 99)
    monkeypatch.setattr(finder, "MIN_DIVERGENCE", 0)
    crop = finder.search_rows(source, prompts, [row])[0]
    assert crop.box == max(scores, key=scores.get)
    assert crop.score == pytest.approx(scores[crop.box], abs=1e-4)
    monkeypatch.setattr(finder, "MIN_DIVERGENCE", 0.7)  # above log 2, the most that there is
    assert finder.search_rows(source, prompts, [row]) == {0: None}
