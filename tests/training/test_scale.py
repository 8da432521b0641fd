"""Experts, context ranks and a frozen teacher, beyond the gradients that test_parity.py compares."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.export import export
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.training.planning.plan import plan_dry_run
from megatron_opdv.verify import parity
from megatron_opdv.verify.cases import write_case
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import Size, write_random_model
from tests.checkpoint.test_conversion import tensors_of
from tests.processes import Forked, lines, train_each
from tests.run.test_resume import assert_same_run
from tests.training.layouts import CP, EP, FULL, PP, SHARDED, TOLERANCE, TP

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (2, [f"{EP} {SHARDED}", CP]),
        (4, [f"{EP} {PP}", f"{EP} {CP} {SHARDED}", f"{EP} {TP}"]),
    ],
)
def test_sampling_and_resuming_do_not_depend_on_the_layout(
    flags, held_out_rows, tiny_model, tmp_path, processes, layouts
):
    """Three prompts, of which some responses end early, leave the ranks unequal work."""
    common = [f"--hf-model={tiny_model('qwen3_5_moe')}", f"--valid-data-path={held_out_rows}", *parity.FLAGS]
    common += ["--train-iters=3", "--global-batch-size=3", "--rollouts-per-prompt=2", "--micro-batch-size=1"]
    commands = [flags(tmp_path / str(index), *common, *each.split()) for index, each in enumerate(layouts)]
    commands += [
        flags(tmp_path / "mixed", *common, *each.split(), "--exit-interval=1") for each in layouts[:2]
    ]
    commands += [flags(tmp_path / "twice", *common, *layouts[0].split(), "--exit-interval=2")] * 2
    assert train_each(processes, commands, tmp_path) == [None] * len(commands)
    assert_same_run(tmp_path / "twice", tmp_path / "0")
    assert (
        train_each(1, [flags(tmp_path / name, *common) for name in ("mixed", "alone")], tmp_path)
        == [None] * 2
    )

    def drawn(run):
        texts = [each["text"] for each in lines(run / "validation/step_000003.jsonl")]
        return texts, [
            each["response_ids"] for path in sorted(run.glob("rollouts/*")) for each in lines(path)
        ]

    def counts(run):
        keys = "experts/max_load", "experts/idle_fraction", "trust_fraction"
        return [[step[key] for key in keys] for step in lines(run / "metrics.jsonl")]

    for run in (tmp_path / name for name in ("mixed", *map(str, range(len(layouts))))):
        assert drawn(run) == drawn(tmp_path / "alone") and counts(run) == counts(tmp_path / "alone")
        errors = parity.relative_errors(parity.run_outcome(run), parity.run_outcome(tmp_path / "alone"))
        assert max(errors.values()) < TOLERANCE


class Balancing(PlainTrainer):
    """Adds Switch's loss of each group's tokens, the prompt's once, weighted by their share of the step."""

    coefficient = 0.05

    def step(self, responses):
        groups = [self.router_logits(self.rows[row], group) for row, group in responses.items()]
        step_tokens = sum(logits.shape[1] for logits in groups)
        loss = 0
        self.load = 0
        for logits in groups:
            _, tokens, experts = logits.shape
            counts = torch.zeros_like(logits).scatter_(2, logits.topk(2).indices, 1).sum(1)
            self.load = self.load + counts
            shares = counts / counts.sum(1, keepdim=True)
            loss += (shares * logits.softmax(-1).mean(1)).sum() * experts * tokens / step_tokens
        self.optimizer.zero_grad(set_to_none=False)
        (self.coefficient * loss).backward()
        self.optimizer.zero_grad = lambda **_: None  # so that the step adds to this gradient
        return super().step(responses)

    def router_logits(self, row, group):
        """[layers, tokens, experts], of the prompt once and of each distinct response."""
        prompt = self.inputs(row["problem"], self.images(row["images"]))
        by_layer = []
        hooks = []
        for name, module in self.student.named_modules():
            if name.endswith("mlp.gate"):
                hooks.append(module.register_forward_hook(lambda _, __, output: by_layer.append(output[0])))
        pieces = []
        for fed in dict.fromkeys(tuple(ids[:-1]) for ids in group):
            by_layer.clear()
            self.logits(self.student, prompt, [*fed, 0])
            first = prompt["input_ids"].shape[1] if pieces else 0
            pieces.append(torch.stack(by_layer)[:, first:])
        for hook in hooks:
            hook.remove()
        return torch.cat(pieces, 1)


def test_the_balancing_loss_and_the_load_leave_padding_out(tiny_model, tmp_path):
    case = parity.awkward_case(tmp_path, tiny_model("qwen3_5_moe"))
    case = replace(case, steps=case.steps[:1])
    plain = Balancing(case.model, case.data, **parity.PLAIN_OPTIONS)
    wanted, layouts = parity.plain_outcome(case, plain), [EP, f"{EP} {TP} {FULL}", CP, PP]
    common = (
        *parity.FLAGS,
        "--train-iters=1",
        "--micro-batch-size=1",
        f"--moe-aux-loss-coeff={plain.coefficient}",
    )
    commands = [[*case.flags(tmp_path / str(i)), *common, *each.split()] for i, each in enumerate(layouts)]
    assert train_each(2, commands, tmp_path) == [None] * len(commands)
    for run in (tmp_path / str(index) for index in range(len(layouts))):
        assert max(parity.relative_errors(parity.run_outcome(run), wanted).values()) < TOLERANCE
        (step,) = lines(run / "metrics.jsonl")
        assert step["experts/max_load"] == pytest.approx((plain.load.amax(1) / plain.load.mean(1)).max())
    without = parity.plain_outcome(case, PlainTrainer(case.model, case.data, **parity.PLAIN_OPTIONS))
    assert parity.gradient_error(without, wanted) > 100 * TOLERANCE


def test_experts_and_whole_ranks_that_get_no_token_have_a_zero_gradient(tmp_path):
    size = replace(Size(), dense_layers=(1, 2, 3), experts=4)
    model = write_random_model(tmp_path / "model", "qwen3_vl_moe", size=size)
    # With no image, every token of layer 0 then has a large first number, which only experts 0 and 1 like.
    plain = PlainTrainer(
        model, (case := write_case(tmp_path, model, [("Hi", [], [])], [{0: [[5, 6, 7]]}])).data
    )
    text = plain.student.model.language_model
    text.embed_tokens.weight.data[:, 0] = 30
    text.layers[0].mlp.gate.weight.data[:, 0] = torch.tensor([3, 3.1, -3, -3])
    plain.student.save_pretrained(model)
    flags = [each for each in case.flags(tmp_path / "run") if "replay" not in each]
    more = "--method=sft", "--train-iters=1", "--global-batch-size=1", EP, *parity.FLAGS
    assert train_each(2, [[*flags, *more]], tmp_path) == [None]
    gradients = parity.run_outcome(tmp_path / "run").tensors["gradient"]
    for name in "gate_up", "down":
        stack = gradients[f"model.language_model.layers.0.mlp.experts.{name}_proj"]
        assert stack.any(1).tolist() == [True, True, False, False]
    assert lines(tmp_path / "run/metrics.jsonl")[0]["experts/idle_fraction"] == 0.5


@pytest.mark.parametrize(
    ("processes", "layout"), [(2, EP), pytest.param(8, f"{EP} {PP} {TP} {CP}", marks=slow)]
)
def test_the_push_gathers_the_sources_own_tensors(flags, tiny_model, tmp_path, processes, layout):
    model = tiny_model("qwen3_5_moe")
    command = flags(tmp_path, "--hf-model", model, *layout.split(), "save_pushed")
    assert train_each(processes, [command], tmp_path) == [None]
    torch.testing.assert_close(torch.load(tmp_path / "pushed.pt"), tensors_of(model), rtol=0, atol=0)


def test_a_frozen_teacher_is_not_saved_and_must_stay_the_same(flags, tiny_model, tmp_path):
    teacher, run = f"--teacher-hf-model={tiny_model('qwen3_vl', wide=True)}", tmp_path / "twice"
    commands = [flags(tmp_path / "once", teacher), flags(run, teacher, "--exit-interval=3"), flags(run)]
    commands += [flags(run, f"--teacher-hf-model={tiny_model('qwen3_vl')}"), flags(run, teacher)]
    errors = train_each(1, commands, tmp_path)
    assert [error and "--teacher-hf-model is another" in error for error in errors] == [
        None,
        None,
        True,
        True,
        None,
    ]
    once, twice = (parity.read_checkpoint(folders.latest(each).path) for each in (tmp_path / "once", run))
    assert once.keys() == {"student", "exp_avg", "exp_avg_sq"}
    torch.testing.assert_close(twice, once, rtol=0, atol=0)
    with pytest.raises(UserError, match="has no teacher of its own"):
        export(run, tmp_path / "hf", "teacher")


def test_a_teacher_with_other_tokens_is_refused_before_weights_load(flags, tiny_model, tmp_path):
    teacher = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "teacher")
    content = json.loads((teacher / "tokenizer.json").read_text())
    tokens = content["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(content))
    (teacher / "model.safetensors").unlink()
    message = Forked("train", *flags(tmp_path / "run", "--teacher-hf-model", teacher)).ends(2)
    assert f"tokenizer differs from the student's, first at token {tokens['b']}" in message


@pytest.mark.parametrize(
    ("family", "more", "message"),
    [
        ("qwen3_vl", EP, "--expert-model-parallel-size has no effect"),
        ("qwen3_vl", "--moe-aux-loss-coeff=0.1", "--moe-aux-loss-coeff has no effect"),
        ("qwen3_vl_moe", "--expert-model-parallel-size=4", "does not divide the model's 6 experts"),
        (
            "qwen3_vl_moe",
            f"{EP} --world-size=3",
            "--expert-model-parallel-size 2 needs a multiple of 2 processes",
        ),
        ("qwen3_vl", f"{CP} {TP} --world-size=2", "needs a multiple of 4 processes"),
        ("qwen3_vl_moe", "--moe-expert-capacity-factor=1", "drop no token"),
        ("qwen3_vl", "--teacher-hf-model=./none", "^--teacher-hf-model: ./none is not a folder"),
        (
            "qwen3_vl",
            "--teacher-hf-model=m --method=grpo",
            "--teacher-hf-model has no effect with --method grpo",
        ),
        ("qwen3_vl", "--teacher-hf-model=m --teacher-ema-rate=0.1", "--teacher-ema-rate has no effect"),
    ],
)
def test_mistakes(flags, tiny_model, tmp_path, family, more, message):
    with pytest.raises(UserError, match=message):
        plan_dry_run(
            parse_settings(flags(tmp_path, "--hf-model", tiny_model(family), "--dry-run", *more.split()))
        )
