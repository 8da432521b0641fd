"""The docs' table of models, against the planner."""

import pytest
import transformers as hf

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.methods.base import METHODS
from megatron_opdv.models.families.registry import FAMILIES, family_names, family_of
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.training.planning import footprint
from megatron_opdv.training.planning.workload import Workload
from tests.models.families.backbones import BACKBONES, text_sizes, true_config
from tests.models.families.gemmas import GEMMAS
from tests.processes import ROOT

PAGE = ROOT / "docs/reference/training.md"
PROMPT_TOKENS = 3366
CARDS = (8, 12, 16, 24, 32, 48, 80, 96, 141)
SHARED_FLAGS = "--bf16 --recompute-as-needed --max-response-length 256 --max-tokens-per-pack 2048"
COLUMNS = {
    "4-bit": "--lora-rank 16 --load-in-4bit",
    "adapters": "--lora-rank 16",
    "all weights": "--optimizer-cpu-offload",
}


def smolvlm_config(*sizes):
    text = {"model_type": "llama", "vocab_size": 49280, **text_sizes(*sizes)}
    vision = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    }
    return hf.Idefics3Config(text_config=text, vision_config=vision, scale_factor=4)


@pytest.fixture(scope="module")
def families():
    """The family of each real model, by the model's name, in the table's order."""
    configs = {
        "SmolVLM-256M": smolvlm_config(576, 1536, 30, 9, 3),
        "SmolVLM-500M": smolvlm_config(960, 2560, 32, 15, 5),
    }
    configs |= {name: true_config(name) for name in BACKBONES}
    configs |= {name: make_config() for name, make_config in GEMMAS.items()}
    return {name: family_of(config) for name, config in configs.items() if config.model_type in FAMILIES}


def smallest_card(family, flags):
    """Return the first of CARDS that a dry run with these flags would accept, or "–"."""
    command = f"--hf-model m --data-path d --save s --dry-run {SHARED_FLAGS} {flags}".split()
    settings = parse_settings(command)
    if settings.load_in_4bit and family.experts:  # which the planner refuses
        return "–"
    workload = Workload(
        settings=settings,
        method=METHODS[settings.method](settings),
        trainable=Trainable.of(settings, family),
        tied=family.config.tie_word_embeddings,
        teacher=None,
        needs_sampler=True,
        longest_prompt=PROMPT_TOKENS,
        longest_training_prompt=PROMPT_TOKENS,
    )
    peak = footprint.peak(footprint.estimate(workload, stage=0, free_memory=0))
    for card in CARDS:
        on_card = workload.with_settings(gpu_memory_gb=card)
        if peak <= footprint.planned_free_memory(on_card.settings):
            return str(card)
    return "–"


def table_row(name, family):
    sharded_sizes = family.sharded_sizes().values()
    tensor_sizes = [ranks for ranks in range(1, 9) if all(size % ranks == 0 for size in sharded_sizes)]
    cards = [smallest_card(family, flags) for flags in COLUMNS.values()]
    cells = [name, ", ".join(map(str, tensor_sizes)), *cards]
    return f"| {' | '.join(cells)} |"


@pytest.mark.fast
def test_the_table_gives_each_model_the_planners_smallest_card(families):
    section = PAGE.read_text().partition("\n## Models\n")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]  # without the header
    right_rows = [table_row(name, family) for name, family in families.items()]
    if rows != right_rows:
        pytest.fail("\n".join([f"The rows under 'Models' in {PAGE} must be:", *right_rows]), pytrace=False)
    for flags in (SHARED_FLAGS, *COLUMNS.values()):
        assert f"`{flags}`" in section


@pytest.mark.fast
def test_every_family_has_a_model_in_the_table(families):
    assert {family.name for family in families.values()} == set(family_names())
