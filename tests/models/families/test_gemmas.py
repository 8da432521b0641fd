"""The Gemmas in one process: the real sizes, their files, their images and their sampler."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

from megatron_opdv.config.layout import Layout
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.types import View
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation import is_correct
from megatron_opdv.evaluation.diagnosis.attention import Prefill, softmax_layers
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.fit import fit_layout
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.models.lora.targets import linear_modules
from megatron_opdv.models.trainable import tensor_shapes
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import check_tensors
from megatron_opdv.rollout.embedded import scheduler, stages
from megatron_opdv.rollout.protocol import Sampling
from megatron_opdv.verify.plain import with_served_masks
from megatron_opdv.verify.plain_inputs import load_plain_model, model_inputs
from tests.models.families.gemmas import GEMMAS
from tests.rollout.embedded.test_engine import PICTURE, start

FAMILIES = ("gemma3", "gemma4", "gemma4_unified")
QUICK = ("gemma-3-4b", "gemma-4-E2B")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in GEMMAS]
)
def test_the_real_sizes_have_transformers_tensors_and_frequencies(name, dims):
    config = GEMMAS[name]()
    family = family_of(config)
    with torch.device("meta"):
        theirs = hf.AutoModelForImageTextToText.from_config(config)
        ours = VisionLanguageModel(family, Layout(), dims)
    shapes = {key: tuple(tensor.shape) for key, tensor in theirs.state_dict().items()}
    del shapes["lm_head.weight"]  # which is tied
    assert tensor_shapes(rule for rule, _ in ours.mapped_parameters()) == shapes
    for rule, parameter in ours.mapped_parameters():
        assert parameter.numel() == torch.Size(rule.local_matrix(1)).numel()

    rotary = type(theirs.model.language_model.rotary_emb)(config.text_config)
    for kind, layer_type in zip(family.layers, config.text_config.layer_types, strict=True):
        torch.testing.assert_close(kind.rope.frequencies(), getattr(rotary, f"{layer_type}_inv_freq"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_has_transformers_logprobs_as_the_window_leaves_the_prompt(
    tiny_model, family, monkeypatch
):
    monkeypatch.setattr(scheduler, "FIRST_CAPACITY", 4)  # the cache grows up to the window, and past it
    monkeypatch.setattr(stages, "PREFILL_TOKENS", 150)
    source, engine, requests = start(tiny_model(family), ends=12)
    short = replace(requests[1].prompt, token_ids=requests[1].prompt.token_ids[:5])
    requests.append(replace(requests[1], prompt=short))
    plain = load_plain_model(source)
    groups = engine.generate(requests, Sampling(n=2, max_tokens=26))
    lengths = {len(response.token_ids) for group in groups for response in group}
    assert min(lengths) < source.config.text_config.sliding_window < max(lengths) / 2
    for request, group in zip(requests, groups, strict=True):
        for response in group:
            ids = response.token_ids
            whole = replace(request.prompt, token_ids=torch.tensor([*request.prompt.token_ids, *ids[:-1]]))
            logits = (
                plain(**with_served_masks(plain, model_inputs(plain, whole))).logits[0, -len(ids) :].double()
            )
            logprobs = logits.log_softmax(-1)[range(len(ids)), ids]
            assert response.logprobs == pytest.approx(logprobs.tolist(), abs=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_diagnosis_agrees_with_whole_attention_matrices(tiny_model, family):
    model = load_plain_model(find_model(tiny_model(family)))
    prompt = load_prompt_builder(tiny_model(family)).build(PICTURE)
    response = list(range(30))
    (score,) = Prefill(model, prompt).score([response], softmax_layers(model.config))

    whole = replace(prompt, token_ids=torch.tensor([*prompt.token_ids, *response]))
    model.set_attn_implementation("eager")
    output = model(**with_served_masks(model, model_inputs(model, whole)), output_attentions=True)
    weights = torch.cat(output.attentions)[:, :, -len(response) :]
    is_visual = whole.token_ids == model.config.image_token_id
    ratio = weights[..., is_visual].sum() / weights[..., ~is_visual].sum()
    assert score.ratio == pytest.approx(ratio.item(), rel=1e-4)
    logprobs = output.logits[0, -len(response) - 1 : -1].log_softmax(-1)[response, response]
    torch.testing.assert_close(score.logprobs, logprobs, atol=5e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_lengths_are_counted_and_answers_end_as_the_template_ends_them(tiny_model, family):
    source = find_model(tiny_model(family))
    prompts = load_prompt_builder(source.folder)
    view = View("<image> or <image>?", (Image.new("RGB", (900, 7)), Image.new("RGB", (5, 7))))
    assert prompts.length(view) == len(prompts.build(view).token_ids)
    answer = prompts.tokenizer.decode(prompts.answer_ids(view, "7", source.end_ids))
    assert answer == ("7<end_of_turn>" if family == "gemma3" else "7<turn|>")
    with pytest.raises(UserError, match="placeholder"):
        prompts.build(View(prompts.tokenizer.image_token))


@pytest.mark.parametrize(("tokens", "budget"), [(70, 70), (279, 140), (5000, 1120)])
def test_a_pixel_limit_chooses_one_of_gemma_4s_budgets(tiny_model, tokens, budget):
    prompts = load_prompt_builder(tiny_model("gemma4"), ImageLimits(max_pixels=tokens * 8**2))
    view = View("<image>", (Image.new("RGB", (30, 20)),))
    token_ids = prompts.build(view).token_ids
    assert 0.8 * budget < (token_ids == prompts.tokenizer.image_token_id).sum() <= budget
    assert prompts.length(view) == len(token_ids)


@pytest.mark.parametrize(
    ("family", "limits", "message"),
    [
        ("gemma3", ImageLimits(max_pixels=9000), "one size"),
        ("gemma4", ImageLimits(max_pixels=9), "at least 4480"),
        ("gemma4", ImageLimits(min_pixels=9), "--min-pixels has no effect"),
    ],
)
def test_limits_with_no_effect_are_refused(tiny_model, family, limits, message):
    with pytest.raises(UserError, match=message):
        load_prompt_builder(tiny_model(family), limits)


def test_gemma_3s_published_names_are_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma3", True), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name] for name in tensors}
    assert "vision_tower.vision_model.post_layernorm.bias" in renamed
    assert "language_model.model.norm.weight" in renamed
    save_file(renamed, folder / "model.safetensors")
    source = find_model(folder)
    check_tensors(family_of(source.config), source)


def test_a_projection_that_gives_keys_and_values_takes_no_adapter():
    modules = set(linear_modules(family_of(GEMMAS["gemma-4-31B"]()).rules(1).values(), "decoder"))
    sliding, full = (f"model.language_model.layers.{layer}.self_attn" for layer in (4, 5))
    assert {f"{sliding}.k_proj", f"{full}.q_proj"} <= modules and f"{full}.k_proj" not in modules


def test_one_key_head_is_refused_two_tensor_ranks_with_a_layout_that_works():
    with pytest.raises(UserError, match="--tensor-model-parallel-size 1 --pipeline-model-parallel-size 2"):
        fit_layout(Layout(tensor_model_parallel_size=2), family_of(GEMMAS["gemma-4-E2B"]()), world_size=2)


def test_experts_are_refused():
    config = GEMMAS["gemma-4-31B"]()
    config.text_config.enable_moe_block = True
    with pytest.raises(UserError, match="with experts is not supported"):
        family_of(config)


def test_gemma_4s_thoughts_are_not_scored_as_its_answer(tiny_model):
    prompts = load_prompt_builder(tiny_model("gemma4"))
    prompts.tokenizer.add_tokens(["<|channel>", "<channel|>"], special_tokens=True)
    text = prompts.decode(prompts.encode("<|channel>thought\nMaybe 8.<channel|>7<turn|>"))
    assert text == "<think>thought\nMaybe 8.</think>7"
    assert is_correct(text, "7") and not is_correct(text, "8")
