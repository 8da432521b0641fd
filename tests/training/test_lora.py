"""Adapters and offloading in real processes, against transformers with the real PEFT."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.export import export
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.training.planning.plan import plan_dry_run
from megatron_opdv.verify import parity
from tests.conftest import FAMILIES
from tests.peft_names import LoraConfig, PeftModel, get_peft_model
from tests.processes import Forked, lines, train_each
from tests.run.test_resume import assert_same_run
from tests.training.layouts import CP, EP, FULL, OVERLAP, PP, SHARDED, SP, TOLERANCE, TP, for_ci
from tests.training.plain_methods import PLAIN

OFFLOAD = "--optimizer-cpu-offload"
TARGETS = {
    "blocks": r".*(text|language)_model\.layers.*proj\w*",
    "all": "all-linear",
    "attention": r".*language_model\.layers.*_attn\..*proj\w*",
    "projector": r".*visual\.merger\.linear_fc\d",
    "some": ["v_proj", "up_proj"],
}
# Processes, flags, and PEFT's targets; with none, every weight trains.
LAYOUTS = [
    (1, "", "blocks"),
    (1, f"{FULL} {OFFLOAD} --micro-batch-size=1", "all"),
    (2, f"{TP} {SP} {FULL}", "all"),
    (2, f"{PP} {FULL} --micro-batch-size=1", "blocks"),
    (2, OVERLAP, "blocks"),
    (1, OFFLOAD, None),
    (2, f"{TP} {SP} {OFFLOAD}", None),
    (2, f"{PP} {OFFLOAD}", None),
    (2, f"{SHARDED} {OFFLOAD}", None),
]
RUNS = [(*layout, family, "opd-v") for layout in LAYOUTS for family in FAMILIES]
RUNS += [(2, TP, "some", "smolvlm", "opd-v"), (2, "", "some", "qwen3_5", "opd-v")]
RUNS += [(2, f"{OVERLAP} {OFFLOAD}", None, "qwen3_vl", "opd-v"), (2, OFFLOAD, None, "smolvlm", "opd-v")]
RUNS += [(1, "", "blocks", "qwen3_vl", method) for method in ("vision-opd", "opsd", "grpo")]
RUNS += [
    (2, f"{EP} {FULL}", "attention", "qwen3_vl_moe", "opd-v"),
    (2, f"{EP} {TP}", "attention", "qwen3_5_moe", "opd-v"),
]
RUNS += [(2, EP, "projector", "qwen3_vl_moe", "opd-v"), (2, CP, "all", "qwen3_5", "opd-v")]
RUNS += [(8, f"{TP} {SP} {PP} {SHARDED} {OFFLOAD}", targets, "qwen3_5", "opd-v") for targets in ("all", None)]
QUICK = {run for run in RUNS if run[0] == 1} | for_ci(
    (run for run in RUNS if run[0] == 2), lambda run: run[:3]
)


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    """adapter(family, targets) is one that PEFT wrote. Its B is not zero, so A has a gradient too."""

    @cache
    def make(family, targets, **options):
        torch.manual_seed(0)
        config = LoraConfig(
            r=3, lora_alpha=2, target_modules=TARGETS[targets], init_lora_weights=False, **options
        )
        folder = tmp_path_factory.mktemp("peft")
        get_peft_model(load(tiny_model(family, True)), config).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="module")
def case(tiny_model, tmp_path_factory):
    """case(family) is a model with its rows and saved rollouts."""

    @cache
    def make(family):
        return parity.awkward_case(tmp_path_factory.mktemp("case"), tiny_model(family, True))

    return make


@pytest.fixture(scope="module")
def folder_of(case, adapter, tmp_path_factory):
    """folder_of(run) is the run's folder. The first call trains all the quick, or slow, runs of its size."""

    def command_of(run, folder):
        _, flags, targets, family, method = run
        trained = f"--lora-init={adapter(family, targets)}" if targets else "--vision-encoder=trained"
        command = [*case(family).flags(folder), *flags.split(), trained, f"--method={method}"]
        return [*command, *parity.FLAGS, "three_steps"]

    @cache
    def launch(processes, quick):
        root = tmp_path_factory.mktemp(f"x{processes}")
        commands = []
        for index, run in enumerate(RUNS):
            if run[0] == processes and (run in QUICK) == quick:
                commands.append(command_of(run, root / str(index)))
        assert train_each(processes, commands, root) == [None] * len(commands)
        return root

    return lambda run: launch(run[0], run in QUICK) / str(RUNS.index(run))


@pytest.fixture(scope="module")
def plain(case, adapter):
    """plain(targets, family, method) is the plain trainer after the case's steps, and its outcome."""

    @cache
    def train(targets, family, method):
        trained = {"adapter": adapter(family, targets)} if targets else {"train_encoder": True}
        trainer = PLAIN[method](case(family).model, case(family).data, **trained, **parity.PLAIN_OPTIONS)
        return trainer, parity.plain_outcome(case(family), trainer)

    return train


@pytest.mark.parametrize(
    "run", [pytest.param(run, id=str(run), marks=[pytest.mark.slow] * (run not in QUICK)) for run in RUNS]
)
def test_three_steps_agree_with_transformers_and_peft(run, folder_of, plain):
    got, (_, wanted) = parity.run_outcome(folder_of(run)), plain(*run[2:])
    errors = parity.relative_errors(got, wanted)
    print(f"{run}: largest error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}
    assert all(".lora_" in name for name in got.tensors["student"]) == bool(run[2])
    first = parity.read_checkpoint(folder_of(run) / "iter_0000001")
    for kind in got.tensors.keys() - {"gradient"}:  # or the weights' agreement would say nothing
        moves = [(each - first[kind][name]).norm() / each.norm() for name, each in got.tensors[kind].items()]
        assert torch.tensor(moves).median() > 3 * TOLERANCE


@pytest.mark.parametrize("kind", ["student", "teacher"])
def test_transformers_loads_the_merged_export_and_peft_the_adapter(
    family, kind, folder_of, plain, case, tmp_path
):
    run = (*LAYOUTS[1], family, "opd-v")
    trainer, _ = plain(*run[2:])
    export(folder_of(run), tmp_path / "merged", kind)
    export(folder_of(run), tmp_path / "peft", kind, adapter=True)
    prompt, ids = (
        trainer.inputs(trainer.rows[0]["problem"], trainer.images(trainer.rows[0]["images"])),
        [5, 6, 7],
    )
    wanted, base = trainer.logits(getattr(trainer, kind), prompt, ids), load(case(family).model)
    assert (trainer.logits(base, prompt, ids) - wanted).norm() > 0.01 * wanted.norm()
    for model in load(tmp_path / "merged"), PeftModel.from_pretrained(base, tmp_path / "peft"):
        assert (trainer.logits(model, prompt, ids) - wanted).norm() < TOLERANCE * wanted.norm()


def test_new_adapters_start_as_the_model_in_any_layout_and_resume_bit_for_bit(flags, tiny_model, tmp_path):
    """With the embedded sampler, which must follow the adapters, at a temperature and a top-p of its own."""
    common = "--lora-rank=4", "--train-iters=4", "--temperature=0.7", "--top-p=0.9", "--rollouts-per-prompt=3"
    common += (f"--hf-model={tiny_model('qwen3_5', True)}",)
    layouts = {"dp": "", "tp": f"{TP} {SP}", "pp": PP, "offloaded": f"--bf16 {SHARDED} {OFFLOAD}"}
    commands = [
        flags(tmp_path / name, *common, "--save-interval=1", *more.split()) for name, more in layouts.items()
    ]
    for name in "tp", "offloaded":
        commands += [
            flags(tmp_path / f"{name}-twice", *common, *layouts[name].split(), "--exit-interval=2")
        ] * 2
    assert train_each(2, commands, tmp_path) == [None] * len(commands)
    for name in "tp", "offloaded":
        assert_same_run(tmp_path / f"{name}-twice", tmp_path / name)
    first = parity.read_checkpoint(tmp_path / "dp/iter_0000001")["student"]  # the warm-up starts at 0
    assert all(each.any() != (".lora_B." in name) for name, each in first.items())
    blocks = [
        name
        for name, each in load(tiny_model("qwen3_5", True)).named_modules()
        if ".layers." in name and isinstance(each, torch.nn.Linear)
    ]
    assert {name.partition(".lora_")[0] for name in first} == set(blocks)
    for name in "dp", "tp", "pp":
        torch.testing.assert_close(
            parity.read_checkpoint(tmp_path / name / "iter_0000001")["student"], first, rtol=0, atol=0
        )
        metrics = lines(tmp_path / name / "metrics.jsonl")
        assert max(each["rollout_logprob_gap"] for each in metrics) < 1e-5
        assert [each["loss"] for each in metrics] == pytest.approx(
            [each["loss"] for each in lines(tmp_path / "dp/metrics.jsonl")], rel=1e-3
        )


def test_a_run_is_exported_served_and_evaluated_without_its_source(
    flags, held_out_rows, tiny_model, tmp_path
):
    rows = held_out_rows
    source, run = shutil.copytree(tiny_model("qwen3_vl", True), tmp_path / "source"), tmp_path / "run"
    before = load_file(source / "model.safetensors")
    before = {name: each.clone() for name, each in before.items()}
    more = (
        "--method=sft",
        "--lora-rank=8",
        "--lora-targets",
        "q_proj",
        "down_proj",
        "--lr=1e-2",
        "--train-iters=8",
    )
    command = "train", *flags(run, "--hf-model", source, "--valid-data-path", rows, *more)
    Forked(*command).ends()
    assert "--lora-rank was 8 and is 2" in Forked(*command, "--lora-rank=2").ends(2)
    shutil.rmtree(source)
    assert json.loads((folders.latest(run).path / "opdv.json").read_text())["format_version"] == 2
    assert str(run / "hf_0000008") in Forked("serve", "--hf-model", run, "--vllm=/bin/echo").ends()
    (served,) = run.glob("hf_*/model.safetensors")
    changed = {
        name.split(".")[-2] for name, each in load_file(served).items() if not each.equal(before[name])
    }
    assert changed == {"q_proj", "down_proj"}
    options = "--hf-model", run, "--data-path", rows, "--max-response-length=5", "--output", tmp_path / "out"
    Forked("eval", *options).ends()
    (answers,) = tmp_path.glob("out/*/rows-*.jsonl")
    early, late = (
        [each["text"] for each in lines(run / f"validation/step_00000{step}.jsonl")] for step in (0, 8)
    )
    assert [each["response"] for each in lines(answers)] == late != early
    Forked("diagnose", *options, "--limit=2", "--rollouts-per-prompt=2").ends()


@pytest.mark.fast
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--lora-alpha=8", "no effect without --lora-rank"),
        ("--lora-rank=0", "must be above 0"),
        ("--lora-rank=2 --lora-targets lm_head", "no adapter can go on lm_head. Choose from .*q_proj"),
        ("--lora-rank=2 --lora-targets qkv", "need --vision-encoder trained"),
        (f"--lora-rank=2 --lora-targets layers.0.mlp.up_proj {PP}", "stage would have no adapter"),
        ("--lora-init=absent", "absent must hold adapter_config.json"),
        ("--lora-init={plain} --lora-rank=4", "differs from the 3"),
        ("--lora-init={plain} --lora-targets q_proj", "no effect with --lora-init"),
        ("--lora-init={other}", "no linear layer of a block"),
        ("--lora-init={dora}", "no plain LoRA, as it has use_dora"),
    ],
)
def test_mistakes_are_refused_before_weights_load(flags, adapter, tmp_path, more, message):
    known = {"plain": adapter("qwen3_vl", "some"), "other": adapter("smolvlm", "some")}
    more = more.format(**known, dora=adapter("qwen3_vl", "some", use_dora=True))
    with pytest.raises(UserError, match=message):
        plan_dry_run(parse_settings(flags(tmp_path, "--dry-run", *more.split())))


@pytest.mark.fast
def test_the_default_rate_and_pefts_scale(flags, adapter, tiny_model, tmp_path):
    required = ["--hf-model=m", "--data-path=d", "--save=s", "--lora-rank=8"]
    assert [
        parse_settings([*required, f"--method={each}"]).lr for each in ("opd-v", "grpo")
    ] == pytest.approx([2e-5, 1e-5])
    folder = adapter("qwen3_vl", "some", use_rslora=True)
    theirs = PeftModel.from_pretrained(load(tiny_model("qwen3_vl", True)), folder).modules()
    lora = plan_dry_run(parse_settings(flags(tmp_path, "--dry-run", "--lora-init", folder))).trainable.lora
    assert lora.scale == pytest.approx(
        next(each.scaling["default"] for each in theirs if hasattr(each, "lora_A"))
    )
