"""Held-out rows with no answer are scored by agreement with the starting model's sharpest view."""

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_opdv.data.types import Row
from megatron_opdv.evaluation.before_after import compare_run
from megatron_opdv.report.before_after import write_before_after
from megatron_opdv.storage import write_records
from tests.data.samples import noise
from tests.processes import Forked, lines


def plain_response(folder, image, max_pixels):
    """Return transformers' greedy response of five tokens to "What?"."""
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    size = {"shortest_edge": processor.image_processor.size["shortest_edge"], "longest_edge": max_pixels}
    inputs = processor(text=[text], images=[[image]], size=size, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=5, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_references_are_the_starting_models_and_outlast_a_resume(flags, tiny_model, tmp_path):
    images = [noise(300, 200, seed) for seed in (11, 12, 13)]
    records = []
    for index, more in enumerate([{}, {"bbox": [10, 10, 40, 30]}, {"answer": "7"}]):
        images[index].save(tmp_path / f"{index}.png")
        records.append({"images": [f"{index}.png"], "problem": "<image>What?"} | more)
    write_records(tmp_path / "test.jsonl", records)
    run = tmp_path / "run"
    more = "--valid-data-path", tmp_path / "test.jsonl", "--max-pixels=4096", "--train-iters=2", "--lr=3e-2"
    Forked("train", *flags(run, *more, "--exit-interval=1")).ends()
    output = Forked("train", *flags(run, *more)).ends()
    assert "of 2 agree with the starting model's sharpest view" in output and "0 of 1 right" in output

    model = tiny_model("qwen3_vl", True)
    crop = images[1].crop((10, 10, 40, 30)).resize((60, 40), Image.Resampling.LANCZOS)
    wanted = [plain_response(model, images[0], 4 * 4096), plain_response(model, crop, 4096), None]
    before, after = (lines(run / f"validation/step_00000{step}.jsonl") for step in (0, 2))
    assert [record.get("reference") for record in before] == wanted
    assert [record.get("reference") for record in after] == wanted
    assert before[0]["text"] != wanted[0]  # so the sharp view was not the student's own
    assert ["correct" in record for record in after] == [False, False, True]
    last = lines(run / "metrics.jsonl")[-1]
    assert (last["eval/accuracy"], last["eval/rows"]) == (0, 3)
    assert last["eval/agreement"] == sum(record["text"] == record.get("reference") for record in after) / 2
    assert "Agreement with the starting model" in (run / "before_after.html").read_text()


def write_validations(run, before, after):
    for step, records in {0: before, 16: after}.items():
        numbered = [{"row": row} | record for row, record in enumerate(records)]
        write_records(run / f"validation/step_{step:06d}.jsonl", numbered)


def test_the_comparison_tells_format_from_sight_and_accuracy_from_agreement(tmp_path):
    def records(texts, agrees):
        scored = [{"answer": "7.5", "text": text, "correct": text == "7.5"} for text in texts]
        return [{"text": "", "reference": "", "agrees": verdict} for verdict in agrees] + scored

    before = records(["7.5", "1", "7.5 or 1", "The price is", "17.5", "7.55", "7.5"], [True, True])
    write_validations(tmp_path, before, records(["7.5", "7.5", "7.5", "1", "7.5", "7.5"], [True, False]))
    scores = compare_run(tmp_path)
    accuracy = scores.accuracy
    assert (accuracy.before, accuracy.after, len(accuracy.pairs)) == (1 / 6, 5 / 6, 6)
    assert 0 < accuracy.change.low < 4 / 6 < accuracy.change.high and scores.gained_by_format == 1
    assert str(scores.agreement).startswith(
        "Agreement with the starting model's sharpest view: 100% before, 50%"
    )
    assert not compare_run(tmp_path, step=8).scores


def test_the_page_shows_each_changed_answer_beside_its_image(tmp_path):
    def records(*texts):
        return [{"text": text, "reference": "<i>9", "agrees": text == "<i>9"} for text in texts]

    write_validations(tmp_path, records("was 1", "kept 2", "<i>9"), records("<i>9", "kept 2", "now 3"))
    noise(40, 30).save(tmp_path / "a.png")
    rows = [Row(index, "", "<image>?", (tmp_path / "a.png",)) for index in range(3)]
    write_before_after(compare_run(tmp_path), rows, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    gained, lost = page.split("Now agrees with the sharpest view: 1 row")[1].split("No longer agrees: 1 row")
    assert "was 1" in gained and "now 3" in lost and "kept 2" not in page and "<i>9" not in page
    assert gained.count("data:image/jpeg") == lost.count("data:image/jpeg") == 1
