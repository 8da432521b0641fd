"""The Qwen backbones, built without weights, and the real SmolVLMs."""

import pytest
import torch
import transformers as hf
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from PIL import Image

from megatron_opdv.config.layout import Layout
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import find_model
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_map import local_name
from megatron_opdv.verify.cases import write_case
from megatron_opdv.verify.plain import PlainTrainer
from tests.models.families.backbones import BACKBONES, true_config
from tests.processes import Forked, lines, train_each

# The others differ from one of these only in their sizes.
QUICK = (
    "Qwen2.5-VL-3B",
    "Qwen3-VL-4B",
    "Qwen3-VL-8B",
    "Qwen3.5-0.8B",
    "Qwen3.5-9B",
    "Qwen3-VL-30B-A3B",
    "Qwen3.5-35B-A3B",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in BACKBONES]
)
def test_every_tensor_maps_both_ways(name, dims):
    config = true_config(name)
    family = family_of(config)
    with torch.device("meta"):
        theirs = dict(hf.AutoModelForImageTextToText.from_config(config).named_parameters())
        ours = VisionLanguageModel(family, Layout(), dims)
    assert sum(each.numel() for each in ours.parameters()) == BACKBONES[name].parameters
    assert sum(each.numel() for each in theirs.values()) == BACKBONES[name].parameters
    rules = [
        rule
        for rule, parameter in ours.mapped_parameters()
        if parameter.view(len(parameter), -1).shape == rule.local_matrix(1)
    ]
    assert len(rules) == len(list(ours.parameters()))
    assert {part.name: part.shape for rule in rules for part in rule.parts} == {
        key: each.shape for key, each in theirs.items()
    }

    for ranks in (1, min(4, family.text.num_key_value_heads)):
        areas = dict.fromkeys(theirs, 0)
        for rule in map(family.rules(ranks).get, (rule.name for rule in rules)):
            shard = torch.empty(rule.local_matrix(ranks), device="meta").view(-1)
            for rank in range(1 if rule.dim is None else ranks):
                for block in rule.blocks(shard, rank, ranks):
                    areas[block.part.name] += block.data.numel()
        assert areas == {key: each.numel() for key, each in theirs.items()}

    # Megatron's own table says what each local name is with Transformer Engine's layers.
    renames = get_gpt_layer_local_submodules(normalization="RMSNorm").sharded_state_dict_keys_map
    names = [rule.name for rule in rules]
    for local in names:
        if family.experts and "decoder" in local and "mlp" in local:  # there the norm is a module of its own
            assert local_name(local) == local
            continue
        fused = local
        for old, new in renames.items():
            fused = fused.replace(old, new)
        if "input_layernorm" in local and local.replace("input_layernorm", "self_attention.in_proj") in names:
            fused = fused.replace("linear_qkv", "in_proj")
        assert local_name(fused) == local
        assert (fused != local) == ("input_layernorm" in local or "pre_mlp" in local)


@pytest.mark.parametrize(
    "name",
    [
        "SmolVLM-256M-Instruct",
        pytest.param("SmolVLM-500M-Instruct", marks=pytest.mark.slow),
        pytest.param("SmolVLM2-256M-Video-Instruct", marks=pytest.mark.slow),
    ],
)
def test_the_real_smolvlm_has_transformers_logits(tmp_path, name):
    model = find_model(f"HuggingFaceTB/{name}")
    assert model.tensor_files
    responses = [[330, 2, 1549, 30, 49279], [216, 39]]
    case = write_case(
        tmp_path, model.folder, [("<image>What is this?", [(300, 200)], [(9, 9)])], [{0: responses}]
    )
    command = [*case.flags(tmp_path / "run"), "--method=grpo", "--no-image-splitting", "save_logits"]
    assert train_each(1, [command], tmp_path) == [None]
    plain = PlainTrainer(case.model, case.data)
    prompt = plain.inputs(
        "<image>What is this?", [Image.open(tmp_path / "0_images_0.png")], do_image_splitting=False
    )
    wanted = torch.cat([plain.logits(plain.teacher, prompt, ids) for ids in responses])
    got = torch.load(tmp_path / "run/logits.pt")[0]
    assert ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 1e-4


@pytest.mark.slow
def test_the_real_smolvlm2_samples_trains_and_exports(flags, tmp_path):
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    more = (
        "--no-image-splitting",
        "--train-iters=2",
        "--global-batch-size=1",
        "--lr=1e-4",
        "--lr-warmup-iters=0",
    )
    Forked("train", *flags(tmp_path / "run", "--hf-model", name, *more)).ends()
    assert all(
        step["grad_norm"] > 0 and step["rollout_logprob_gap"] < 1e-4
        for step in lines(tmp_path / "run/metrics.jsonl")
    )
    Forked("export", "--load", tmp_path / "run", "--output", tmp_path / "hf").ends()
    before, after = (
        hf.AutoModelForImageTextToText.from_pretrained(each).state_dict() for each in (name, tmp_path / "hf")
    )
    assert {key for key in before if torch.equal(before[key], after[key])} == {
        key for key in before if "vision_model" in key
    }
