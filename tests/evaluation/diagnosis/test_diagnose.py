import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_opdv.cli import main
from megatron_opdv.data.types import View
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.diagnosis import figures
from megatron_opdv.evaluation.diagnosis.attention import CHUNK_TOKENS, Prefill, softmax_layers
from megatron_opdv.evaluation.diagnosis.figures import Trajectory, format_diagnosis
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout import hf_decoding
from tests.evaluation.diagnosis.test_verdict import answers


def one_turn(view):
    """Return a view as a chat of one user turn, in the form that a chat template takes."""
    content = []
    for part in re.split("(<image>)", view.text):
        if part == "<image>":
            content.append({"type": "image"})
        elif part:
            content.append({"type": "text", "text": part})
    return [{"role": "user", "content": content}]


def noise(width, height, seed=0):
    """Return an RGB image of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def load(folder, attention="sdpa"):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation=attention).eval()


@torch.no_grad()
def eager(folder, view, response, chosen=slice(None)):
    """Return a response's attention ratio and log-probabilities, from one pass that keeps every matrix.

    `chosen` is a slice of the layers that have softmax attention.
    """
    model = load(folder, "eager")
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(one_turn(view), add_generation_prompt=True, enable_thinking=False)
    images = [list(view.images)] if view.images else None
    inputs = dict(processor(text=[text], images=images, return_tensors="pt"))
    prompt_length = inputs["input_ids"].shape[1]
    ids = torch.tensor([response])
    response_inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": torch.zeros_like(ids),
    }
    for name, tensor in response_inputs.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], tensor], dim=1)
    output = model(**inputs, output_attentions=True)

    matrices = [matrix for matrix in output.attentions if matrix is not None]
    weights = torch.cat(matrices[chosen])[:, :, prompt_length:]  # [layers, heads, response tokens, tokens]
    is_visual = inputs["input_ids"][0] == model.config.image_token_id
    ratio = weights[..., is_visual].sum() / weights[..., ~is_visual].sum()
    all_logprobs = output.logits[0, prompt_length - 1 : -1].log_softmax(-1)
    return ratio.item(), all_logprobs[range(len(response)), response]


def test_ratio_and_logprobs_agree_with_eager_attention(tiny_model, family):
    folder = tiny_model(family)
    model, builder = load(folder), load_prompt_builder(folder)
    long = builder.encode("It is hard to say, really. " * 4)
    responses = [long, builder.encode("7"), builder.encode("A cat."), long]
    assert len(long) > CHUNK_TOKENS
    layers = softmax_layers(model.config)
    for view in (View("See <image> and <image>.", (noise(64, 40), noise(24, 48))), View("No image.")):
        scores = Prefill(model, builder.build(view)).score(responses, layers)
        for response, score in zip(responses, scores, strict=True):
            ratio, logprobs = eager(folder, view, response)
            assert score.ratio == pytest.approx(ratio, rel=1e-5) and (ratio > 0) == bool(view.images)
            torch.testing.assert_close(score.logprobs, logprobs, atol=2e-5, rtol=0)
    view = View("<image>What?", (noise(48, 48),))
    (last,) = Prefill(model, builder.build(view)).score([long], layers[-1:])
    assert last.ratio == pytest.approx(eager(folder, view, long, slice(-1, None))[0], rel=1e-5)


class Largest(TorchDispatchMode):
    """Notes in `elements` the size of the largest tensor that any operation returns."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf):
                self.elements = max(self.elements, leaf.numel())
        return result


def test_no_tensor_comes_near_the_square_of_an_8000_token_prompt(tiny_model, family):
    builder, model = load_prompt_builder(tiny_model(family)), load(tiny_model(family))
    prompt = builder.build(View("<image>" + "x" * 8000, (noise(32, 32),)))
    with Largest() as largest:
        Prefill(model, prompt).score([builder.encode("y" * 141)], softmax_layers(model.config))
    assert len(prompt.token_ids) > 8000 and 8000 < largest.elements < 8000**2 / 20


def trajectory(row, correct, margin, gain=0.0):
    """Return the trajectory of a response whose tokens all have one margin."""
    return Trajectory(
        row=row,
        response_ids=(),
        text="",
        correct=correct,
        margin=margin,
        weight=max(margin, 0),
        trust_fraction=float(margin > 0),
        teacher_gain=gain,
        ratios={"negative": 0.1, "student": 0.2, "positive": 0.3 + margin / 10},
    )


def diagnose(trajectories, bins=5):
    return figures.diagnose(trajectories, answers([(True, True)]), bins)


def test_rows_that_are_all_wrong_get_wilsons_interval_and_equal_margins_none():
    found = diagnose([trajectory(row, False, 0.3) for row in range(20) for _ in range(4)])
    assert found["accuracy"] == pytest.approx({"value": 0, "low": 0, "high": 0.1611}, abs=5e-5)  # Newcombe's
    assert found["margin"] == {"value": pytest.approx(0.3), "low": None, "high": None}
    assert "| +0.300      |        80 | 0% (0% to 16%) |" in format_diagnosis(found)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1e-12, -1e-5, 0.1, 0.10001, 3])), min_size=1))
@example([(True, 0.1)] * 6 + [(False, 0.10001)] * 6)
def test_no_interval_has_equal_ends(rows):
    found = diagnose([trajectory(i, right, margin, margin) for i, (right, margin) in enumerate(rows * 3)])
    spans = re.findall(r"([-+]?[\d.]+)%? to ([-+]?[\d.]+)", format_diagnosis(found))
    stored = re.findall(r'"low": ([^n,]+), "high": ([^,}]+)', json.dumps(found))
    assert spans and all(float(low) < float(high) for low, high in spans + stored)


def test_figures_by_hand():
    found = diagnose(
        [trajectory(i // 2, i in (2, 4, 5), m) for i, m in enumerate([-1, 0, 1, 2, 3, 7])], bins=2
    )
    assert (found["margin"]["value"], found["accuracy"]["value"]) == (2, 0.5)
    assert found["margin_right_minus_wrong"]["value"] == pytest.approx(11 / 3 - 1 / 3)
    table = [
        (i["from"], i["to"], i["responses"], i["accuracy"]["value"], i["ratio_gap"]["value"])
        for i in found["intervals"]
    ]
    assert table == [pytest.approx((-1, 1, 3, 1 / 3, 0.2)), pytest.approx((2, 7, 3, 2 / 3, 0.6))]
    assert found["margin"]["low"] is None  # three rows are too few


def test_copies_of_a_response_do_not_narrow_the_interval():
    rng = random.Random(0)
    rows = [trajectory(row, None, rng.gauss(1, 1)) for row in range(100)]
    error = np.std([t.margin for t in rows]) / 10
    for found in (diagnose(rows), diagnose(rows * 8)):
        assert found["margin"]["high"] - found["margin"]["low"] == pytest.approx(2 * 1.96 * error, rel=0.1)
        assert found["accuracy"] is None


@pytest.mark.parametrize(("sign", "words"), [(1, "favours right"), (-1, "favours WRONG"), (0, "not shown")])
def test_the_finding_follows_the_teacher(sign, words):
    rows = [
        trajectory(row, right, 1.0, sign * right + row % 2) for row in range(20) for right in (True, False)
    ]
    assert words in diagnose(rows)["findings"][1] and ("not shown" in diagnose(rows)["findings"][1]) == (
        sign == 0
    )


@pytest.fixture
def run(tmp_path):
    """A function that runs `opdv diagnose` on one row, checks its status, and returns diagnosis.json.

    Its further keywords replace the row's fields.
    """
    noise(64, 64).save(tmp_path / "a.png")
    noise(30, 30, seed=1).save(tmp_path / "crop.png")
    noise(30, 30, seed=2).save(tmp_path / "bad.png")

    def run(folder, *flags, status=0, **fields):
        row = {"images": ["a.png"], "problem": "<image>What?", "teacher_images": ["crop.png"], "answer": "7"}
        (tmp_path / "d.jsonl").write_text(json.dumps(row | fields))
        paths = ["--hf-model", folder, "--data-path", tmp_path / "d.jsonl", "--output", tmp_path / "out"]
        sizes = ["--rollouts-per-prompt", "2", "--max-response-length", "4"]
        assert main(["diagnose", *map(str, paths), *sizes, *flags]) == status
        if status:
            return None
        return json.loads((tmp_path / "out/diagnosis.json").read_text())

    return run


def test_the_command_reports_what_eager_attention_gives_for_the_three_views(
    run, tiny_model, family, tmp_path
):
    folder = tiny_model(family)
    found = run(folder, negative_images=["bad.png"])
    assert len(found["trajectories"]) == 2 and (tmp_path / "out/diagnosis.html").exists()
    for each in found["trajectories"]:
        logprobs = {}
        for role, name in {"student": "a", "positive": "crop", "negative": "bad"}.items():
            view = View("<image>What?", (Image.open(tmp_path / f"{name}.png"),))
            ratio, logprobs[role] = eager(folder, view, each["response_ids"])
            assert each["ratios"][role] == pytest.approx(ratio, rel=1e-5)
        assert each["margin"] == pytest.approx(
            (logprobs["positive"] - logprobs["negative"]).mean().item(), abs=2e-5
        )
        assert each["teacher_gain"] == pytest.approx(
            (logprobs["positive"] - logprobs["student"]).sum().item(), abs=1e-4
        )


def test_the_verdict_has_transformers_greedy_responses_and_encodes_no_image_for_them(
    run, tiny_model, family, tmp_path, monkeypatch, capsys
):
    folder, encoded, load_model = tiny_model(family), [], hf_decoding.load_model

    def counting(*args):
        model = load_model(*args)
        encoder = model.model.vision_model if family == "smolvlm" else model.model.visual
        encoder.register_forward_hook(lambda *_: encoded.append(1))
        return model

    monkeypatch.setattr(hf_decoding, "load_model", counting)
    (row,) = run(folder)["verdict"]["answers"]
    assert len(encoded) == 3 and capsys.readouterr().out.startswith("Verdict: ")
    model, builder, hub = load(folder), load_prompt_builder(folder), find_model(folder)
    for key, name in {"full": "a", "crop": "crop"}.items():
        view = View("<image>What?", (Image.open(tmp_path / f"{name}.png"),))
        text = builder.processor.apply_chat_template(
            one_turn(view), add_generation_prompt=True, enable_thinking=False
        )
        inputs = builder.processor(text=[text], images=[list(view.images)], return_tensors="pt")
        ids = model.generate(
            **inputs, max_new_tokens=4, do_sample=False, suppress_tokens=list(hub.banned_ids)
        )
        ids = ids[0, inputs["input_ids"].shape[1] :].tolist()
        assert row[key] == builder.decode(ids)
        prefill = Prefill(model, builder.build(view))
        assert list(prefill.answer(hub, 4).token_ids) == ids
        stopped = prefill.answer(SimpleNamespace(banned_ids=hub.banned_ids, end_ids=ids[:1]), 4)
        assert (list(stopped.token_ids), stopped.truncated) == (ids[:1], False)


def test_a_blank_crop_is_found_beside_a_second_image_that_is_not(run, tiny_model, tmp_path):
    Image.new("RGB", (30, 30), "white").save(tmp_path / "paper.png")
    two = {"images": ["a.png", "bad.png"], "problem": "<image><image>What?", "answer": None}
    verdict = run(tiny_model("qwen3_vl"), **two, teacher_images=["paper.png"])["verdict"]
    assert verdict["faulty_rows"]["blank"] == [0] and verdict["gain"] is None
    assert run(tiny_model("qwen3_vl"), **two)["verdict"]["faulty_rows"]["blank"] == []


def test_all_rows_are_drawn_and_the_engine_closed_before_the_weights_load_again(
    run, tiny_model, tmp_path, monkeypatch
):
    folder, events, start, load_model = (
        tiny_model("qwen3_vl"),
        [],
        loading.embedded_engine,
        hf_decoding.load_model,
    )
    alone = run(folder)["trajectories"]

    def engine(model):
        real = start(model)
        return SimpleNamespace(
            generate=lambda requests, how: (
                events.append([r.row for r in requests]) or real.generate(requests, how)
            ),
            close=lambda: events.append("closed"),
        )

    monkeypatch.setattr(loading, "embedded_engine", engine)
    monkeypatch.setattr(hf_decoding, "load_model", lambda *args: events.append("loaded") or load_model(*args))
    row = (tmp_path / "d.jsonl").read_text()
    (tmp_path / "many.jsonl").write_text("\n".join([row, row.replace("crop.png", "absent.png"), *[row] * 16]))
    found = run(folder, "--data-path", str(tmp_path / "many.jsonl"), "--on-bad-row", "skip")["trajectories"]
    assert events == [[0, *range(2, 17)], [17], "closed", "loaded"]
    assert found[:2] == alone and len({tuple(each["response_ids"]) for each in found}) == 34


def test_equal_views_are_no_signal_and_flags_take_effect(run, tiny_model):
    folder = tiny_model("qwen3_vl")
    same = run(folder, negative_images=["crop.png"])
    assert same["margin"]["value"] == 0 and same["findings"][0].startswith("No signal")
    assert same["verdict"]["anything_to_learn"] is False
    small = run(folder, "--teacher-max-pixels", "256", "--negative-view", "none")
    assert (
        small["ratios"]["student"] == same["ratios"]["student"] and small["ratios"]["negative"]["value"] == 0
    )
    assert small["ratios"]["positive"]["value"] < same["ratios"]["positive"]["value"]


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [
        (["--layers", "0"], {}, "layer 0 has no softmax attention"),
        (["--negative-view", "prune"], {}, "cannot drop visual tokens"),
        (["--negative-view", "fog"], {}, "--negative-view fog is unknown"),
        (["--teacher-max-pixels", "1"], {}, "--teacher-max-pixels must be"),
        (["--positive-view", "zoom"], {"teacher_images": []}, "line 1: there is nothing to zoom in on"),
        ([], {"teacher_images": []}, "has nothing to teach"),
        (["--on-bad-row", "skip"], {"images": ["absent.png"]}, "every row was skipped"),
    ],
)
def test_mistakes(run, tiny_model, capsys, flags, fields, message):
    run(tiny_model("qwen3_5"), *flags, status=2, **fields)
    assert message in capsys.readouterr().err
