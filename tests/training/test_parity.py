"""Real processes in every layout, against transformers: logits, loss, each gradient, all weights."""

from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from tests.conftest import EXPERT_FAMILIES, FAMILIES
from tests.processes import train_each
from tests.training.plain_methods import PLAIN

TOLERANCE = 1e-4
TP, PP = "--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2"
EP, CP = "--expert-model-parallel-size=2", "--context-parallel-size=2"
SP, SHARDED, FULL = "--sequence-parallel", "--use-distributed-optimizer", "--recompute-granularity=full"
# Buckets so small that every layer has its own.
REDUCE = "--overlap-grad-reduce --ddp-bucket-size=5000"
OVERLAP = f"{REDUCE} {SHARDED} --overlap-param-gather"


@dataclass(frozen=True)
class Run:
    processes: int
    flags: str = ""
    encoder: str = "shared"
    tied: bool = False
    family: str = ""
    method: str = "opd-v"
    teacher: str = ""  # the family of a wider, frozen one

    @property
    def case(self):
        return self.family, self.tied, "--bf16" in self.flags

    def __str__(self):
        flags = self.flags.replace("-model-parallel-size", "").replace("--", "").replace(" ", ",")
        flags += f",teacher={self.teacher}" * bool(self.teacher)
        return f"{self.family},{self.method},x{self.processes},{self.encoder},{'tied,' * self.tied}{flags}"


LAYOUTS = [
    Run(1),
    Run(1, f"{FULL} --micro-batch-size=1", "trained", tied=True),
    Run(2, TP, "trained"),
    Run(2, f"{TP} {SP} --recompute-activations", tied=True),
    Run(2, f"{TP} {SP} {FULL}", "trained", tied=True),
    Run(2, f"{PP} --decoder-first-pipeline-num-layers=3 --max-tokens-per-pack=150"),
    Run(2, "--max-tokens-per-pack=1"),
    Run(2, SHARDED, "trained", tied=True),
    Run(3, f"--pipeline-model-parallel-size=3 {FULL} --micro-batch-size=1", "trained", tied=True),
    Run(4, f"{TP} {PP} {SP} --micro-batch-size=1", "trained", tied=True),
    Run(8, f"{TP} {PP} {SP} {SHARDED} {FULL}", "trained", tied=True),
]
EXPERT_LAYOUTS = [
    Run(1),
    Run(2, f"{EP} --micro-batch-size=1"),
    Run(2, f"{EP} {TP} {FULL}", "trained", tied=True),
    Run(2, f"{OVERLAP} --micro-batch-size=1", "trained"),
    Run(4, f"{EP} {TP} {SHARDED}", "trained"),
    Run(4, f"{EP} {OVERLAP} {FULL} --micro-batch-size=1", "trained", tied=True),
    Run(4, f"{EP} {PP} --micro-batch-size=1 {SHARDED} --optimizer-cpu-offload", tied=True),
    Run(6, f"--expert-model-parallel-size=3 {TP}"),
    Run(8, f"{EP} {TP} {CP} {PP} {SHARDED} {FULL} --max-tokens-per-pack=150", "trained", tied=True),
]
CONTEXT_LAYOUTS = [
    Run(2, CP, "trained", tied=True),
    Run(2, f"{CP} {FULL} {SHARDED} --feature-cache-mb=9"),
    Run(3, "--context-parallel-size=3", "trained"),  # which divides no count of heads
    Run(4, f"{CP} {TP}", "trained"),
    Run(4, f"{CP} {TP} {SP} {FULL}", "trained", tied=True),
    Run(4, f"{CP} {OVERLAP} --micro-batch-size=1", "trained"),
]
SCALED = [replace(layout, family=family) for layout in EXPERT_LAYOUTS for family in EXPERT_FAMILIES]
SCALED += [replace(layout, family=family) for layout in CONTEXT_LAYOUTS for family in FAMILIES]
SCALED += [Run(2, f"{EP} {CP}", "trained", family=family) for family in EXPERT_FAMILIES]
SCALED += [Run(1, "--feature-cache-mb=9", family=family, teacher=family) for family in FAMILIES]
SCALED += [
    Run(2, f"{EP} --micro-batch-size=1", tied=True, family="qwen3_vl", teacher="qwen3_vl_moe"),
    Run(4, f"{TP} {PP} {SP}", "trained", tied=True, family="qwen3_vl", teacher="qwen3_vl"),
    Run(4, f"{TP} {PP} --decoder-first-pipeline-num-layers=3", family="qwen3_5", teacher="qwen3_5_moe"),
]
EXACT = [replace(layout, family=family) for layout in LAYOUTS for family in FAMILIES] + SCALED
MORE = [
    Run(2, "--loss-aggregation=token", family="qwen3_vl"),
    Run(2, CP, family="qwen3_vl", method="grpo"),
    *(
        Run(1, family="qwen3_vl", method=each, teacher="qwen3_vl")
        for each in ("vision-opd", "opsd", "va-opd")
    ),
    Run(2, f"{REDUCE} --micro-batch-size=1", "trained", family="smolvlm"),
    Run(2, f"{OVERLAP} {FULL}", "trained", tied=True, family="qwen3_vl"),
    Run(2, f"{OVERLAP} --micro-batch-size=1", family="qwen3_5"),
    Run(4, f"{PP} {OVERLAP} --micro-batch-size=1", "trained", tied=True, family="qwen3_vl"),
    Run(4, f"{TP} {SP} {OVERLAP}", "trained", family="qwen3_5"),
    Run(1, f"{FULL} --recompute-method=block --recompute-num-layers=1", "trained", family="qwen3_vl"),
    Run(4, f"{PP} {SHARDED}", "trained", tied=True, family="qwen3_vl"),
    Run(4, f"{TP} {SHARDED}", "trained", tied=True, family="qwen3_5"),
    *(
        Run(processes, flags, tied=True, family="qwen3_vl", method=method)
        for method in PLAIN
        for processes, flags in [(1, ""), (4, f"{TP} {PP}")]
        if method != "opd-v"
    ),
]
# Without margins: their rounding moves a few tokens' weights, which would drown every other error.
BF16 = [Run(1, "--bf16", "trained", True, family, "vision-opd") for family in FAMILIES]
BF16 += [Run(4, f"--bf16 {TP} {SP} {SHARDED}", "trained", True, "qwen3_5", "vision-opd")]


def for_ci(runs, layout_of):
    """One run of each layout, with the families taking turns."""
    groups = {}
    for run in runs:
        groups.setdefault(layout_of(run), []).append(run)
    return {group[turn % len(group)] for turn, group in enumerate(groups.values())}


ALL = EXACT + MORE + BF16
QUICK = {run for run in ALL if run.processes == 1} | {replace(LAYOUTS[-2], family="qwen3_vl")}
QUICK |= for_ci((run for run in ALL if run.processes == 2), lambda run: replace(run, family=""))


def each(runs):
    slow = [pytest.mark.slow]
    return pytest.mark.parametrize(
        "run", [pytest.param(run, id=str(run), marks=slow * (run not in QUICK)) for run in runs]
    )


@pytest.fixture(scope="module")
def case(tiny_model, tmp_path_factory):
    @cache
    def make(family, tied, wide):
        folder, model = tmp_path_factory.mktemp("case"), tiny_model(family, tied)
        return (parity.wide_case if wide else parity.awkward_case)(folder, model)

    return make


@pytest.fixture(scope="module")
def folder_of(case, tiny_model, tmp_path_factory, request):
    """Trains all the selected runs of one size at the first call."""
    own = (item for item in request.session.items if item.module is request.module)
    selected = dict.fromkeys(item.callspec.params["run"] for item in own)

    @cache
    def launch(processes):
        root, commands = tmp_path_factory.mktemp(f"x{processes}"), []
        for run in (run for run in selected if run.processes == processes):
            ours, flags = case(*run.case), [*run.flags.split(), "--vision-encoder", run.encoder]
            command = [*ours.flags(root / str(run)), *flags, *parity.FLAGS, "--method", run.method]
            if run.method == "sft":
                command = [flag for flag in command if "replay" not in flag]
                command += ["--train-iters=3", "--global-batch-size=4"]
            command += ["--positive-view=zoom"] * (run.method == "va-opd")
            command += [f"--teacher-hf-model={tiny_model(run.teacher, wide=True)}"] if run.teacher else []
            commands.append(command + ["everything"] * (run in EXACT) + ["three_steps"] * (run in MORE))
        assert train_each(processes, commands, root) == [None] * len(commands)
        return root

    return lambda run: launch(run.processes) / str(run)


@pytest.fixture(scope="module")
def expected(case, tiny_model):
    @cache
    def outcome(key, encoder, method, per_token, teacher, dtype):
        ours = case(*key)
        options = {"train_encoder": encoder == "trained", "per_token": per_token, "dtype": dtype}
        options["teacher"] = teacher and tiny_model(teacher, wide=True)
        plain = PLAIN[method](ours.model, ours.data, **options, **parity.PLAIN_OPTIONS)
        if method == "sft":
            answer = plain.processor.tokenizer.encode("7<|im_end|>")
            ours = replace(ours, steps=[{row: [answer] for row in range(4)}] * 3)
        return parity.plain_outcome(ours, plain)

    return lambda run, dtype=torch.float32: outcome(
        run.case, run.encoder, run.method, "aggregation" in run.flags, run.teacher, dtype
    )


@each(EXACT + MORE)
def test_three_steps_agree_with_transformers(run, folder_of, expected, case):
    got, wanted = parity.run_outcome(folder_of(run)), expected(run)
    errors = parity.relative_errors(got, wanted)
    print(f"{run}: largest error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}
    assert ("teacher" in got.tensors) == (run.method not in ("sft", "grpo") and not run.teacher)
    start = AutoModelForImageTextToText.from_pretrained(case(*run.case).model).state_dict()
    unmoved = {"gradient", "teacher"} if run.method == "seq-kd" else {"gradient"}
    for kind in got.tensors.keys() - unmoved:  # or the weights' agreement would say nothing
        moves = [(each - start[name]).norm() / each.norm() for name, each in wanted.tensors[kind].items()]
        assert torch.tensor(moves).median() > 3 * TOLERANCE


@each(EXACT)
def test_logits_agree_with_transformers(run, folder_of, case):
    ours = case(*run.case)
    plain, got = PlainTrainer(ours.model, ours.data), torch.load(folder_of(run) / "logits.pt")
    for index, group in ours.steps[0].items():
        prompt = plain.inputs(plain.rows[index]["problem"], plain.images(plain.rows[index]["images"]))
        wanted = torch.cat([plain.logits(plain.teacher, prompt, ids) for ids in group])
        assert ((got[index] - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE


@each(EXACT)
def test_there_and_back_is_bit_exact(run, folder_of, case, tmp_path):
    source = load_file(case(*run.case).model / "model.safetensors")
    export(folder_of(run) / "iter_0000000", tmp_path / "hf")
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), source, rtol=0, atol=0)


@each(BF16)
def test_bf16_is_as_close_to_float32_as_transformers_bf16(run, folder_of, expected):
    # Both are rounding noise, so they are alike only in size.
    outcomes = parity.run_outcome(folder_of(run)), expected(run, torch.bfloat16)
    ours, theirs = (parity.gradient_error(each, expected(run)) for each in outcomes)
    print(f"{run}: ours {ours:.3g}, transformers {theirs:.3g}")
    assert ours < 1.5 * theirs
