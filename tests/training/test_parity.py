"""Real processes in every layout, against transformers: logits, loss, each gradient, all weights."""

from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from megatron_opdv.checkpoint.export import export
from megatron_opdv.models.families.registry import family_class
from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from tests.conftest import EXPERT_FAMILIES, FAMILIES, FURTHER_FAMILIES
from tests.processes import batched_runs
from tests.training.layouts import CP, EP, FULL, OVERLAP, PP, REDUCE, SHARDED, SP, TOLERANCE, TP, for_ci
from tests.training.plain_methods import PLAIN


@dataclass(frozen=True)
class Run:
    """One training run to compare."""

    processes: int
    flags: str = ""
    encoder: str = "shared"  # the value of --vision-encoder
    tied: bool = False  # whether the model's head is its embedding
    family: str = ""
    method: str = "opd-v"
    teacher: str = ""  # the family of a wider, frozen one

    @property
    def case(self):
        """The arguments of the `case` fixture: bf16 gets the wide case."""
        return self.family, self.tied, "--bf16" in self.flags

    def __str__(self):
        name = f"{self.family},{self.method},x{self.processes},{self.encoder},"
        if self.tied:
            name += "tied,"
        name += self.flags.replace("-model-parallel-size", "").replace("--", "").replace(" ", ",")
        if self.teacher:
            name += f",teacher={self.teacher}"
        return name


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
        Run(1, family="qwen3_vl", method=method, teacher="qwen3_vl")
        for method in ("vision-opd", "opsd", "va-opd")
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
# The layouts of these families, under OPD-V, are in tests/models/families. Vision-OPD has a frozen teacher.
MORE += [
    Run(1, tied=True, family=family, method=method, teacher=family if method == "vision-opd" else "")
    for family in FURTHER_FAMILIES
    for method in PLAIN
    if method != "opd-v"
]
# Without margins: their rounding moves a few tokens' weights, which would drown every other error.
BF16 = [Run(1, "--bf16", "trained", True, family, "vision-opd") for family in (*FAMILIES, "qwen2_5_vl")]
BF16 += [Run(4, f"--bf16 {TP} {SP} {SHARDED}", "trained", True, "qwen3_5", "vision-opd")]


ALL = EXACT + MORE + BF16
QUICK = {run for run in ALL if run.processes == 1 and run.family not in FURTHER_FAMILIES}
QUICK.add(replace(LAYOUTS[-2], family="qwen3_vl"))
QUICK |= for_ci((run for run in ALL if run.processes == 2), lambda run: replace(run, family=""))


def over(runs):
    """Run a test once for each of `runs`. Those that are not QUICK are marked slow."""
    cases = []
    for run in runs:
        marks = [] if run in QUICK else [pytest.mark.slow]
        cases.append(pytest.param(run, id=str(run), marks=marks))
    return pytest.mark.parametrize("run", cases)


@pytest.fixture(scope="module")
def case(tiny_model, tmp_path_factory):
    """case(family, tied, wide) is a model with its rows and saved rollouts."""

    @cache
    def make(family, tied, wide):
        write_case = parity.wide_case if wide else parity.awkward_case
        return write_case(tmp_path_factory.mktemp("case"), tiny_model(family, tied))

    return make


@pytest.fixture(scope="module")
def folder_of(case, tiny_model, request):
    """folder_of(run) is the run's folder. The first call trains all the selected runs of its size."""

    def command_of(run, folder):
        command = [*case(*run.case).flags(folder), *run.flags.split(), "--vision-encoder", run.encoder]
        command += [*parity.FLAGS, "--method", run.method]
        if run.method == "sft":
            command = [flag for flag in command if "replay" not in flag]
            command += ["--train-iters=3", "--global-batch-size=4"]
        if run.method == "va-opd":
            command.append("--positive-view=zoom")
        if run.teacher:
            command.append(f"--teacher-hf-model={tiny_model(run.teacher, wide=True)}")
        if run in EXACT:
            command.append("everything")
        if run in MORE:
            command.append("three_steps")
        return command

    return batched_runs(request, command_of)


@pytest.fixture(scope="module")
def expected(case, tiny_model):
    """expected(run, dtype) is what plain transformers gets. Runs that differ only in layout share it."""

    @cache
    def outcome(key, encoder, method, per_token, teacher, dtype):
        ours = case(*key)
        options = {"train_encoder": encoder == "trained", "per_token": per_token, "dtype": dtype}
        options["teacher"] = teacher and tiny_model(teacher, wide=True)
        plain = PLAIN[method](ours.model, ours.data, **options, **parity.PLAIN_OPTIONS)
        if method == "sft":
            end_token = family_class(key[0]).turn_end_token or "<|im_end|>"
            answer = plain.processor.tokenizer.encode(f"7{end_token}")
            ours = replace(ours, steps=[{row: [answer] for row in range(4)}] * 3)
        return parity.plain_outcome(ours, plain)

    def of_run(run, dtype=torch.float32):
        per_token = "aggregation" in run.flags
        return outcome(run.case, run.encoder, run.method, per_token, run.teacher, dtype)

    return of_run


@over(EXACT + MORE)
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


@over(EXACT)
def test_logits_agree_with_transformers(run, folder_of, case):
    ours = case(*run.case)
    plain, got = PlainTrainer(ours.model, ours.data), torch.load(folder_of(run) / "logits.pt")
    for index, group in ours.steps[0].items():
        prompt = plain.inputs(plain.rows[index]["problem"], plain.images(plain.rows[index]["images"]))
        wanted = torch.cat([plain.logits(plain.teacher, prompt, ids) for ids in group])
        assert ((got[index] - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE


@over(EXACT)
def test_there_and_back_is_bit_exact(run, folder_of, case, tmp_path):
    source = load_file(case(*run.case).model / "model.safetensors")
    export(folder_of(run) / "iter_0000000", tmp_path / "hf")
    torch.testing.assert_close(load_file(tmp_path / "hf/model.safetensors"), source, rtol=0, atol=0)


@over(BF16)
def test_bf16_is_as_close_to_float32_as_transformers_bf16(run, folder_of, expected):
    # Both are rounding noise, so they are alike only in size.
    outcomes = parity.run_outcome(folder_of(run)), expected(run, torch.bfloat16)
    ours, theirs = (parity.gradient_error(each, expected(run)) for each in outcomes)
    print(f"{run}: ours {ours:.3g}, transformers {theirs:.3g}")
    assert ours < 1.5 * theirs
