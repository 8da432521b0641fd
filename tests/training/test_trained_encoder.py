"""A vision encoder that trains: its own learning rate, and the reuse of a frozen teacher's features."""

import re
from typing import NamedTuple

import pytest
import torch

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from tests.processes import Forked, batched_runs
from tests.training.batches.test_sampling import COUNTER
from tests.training.layouts import PP, SHARDED, TOLERANCE, TP
from tests.training.plain_methods import PLAIN

TRAINED = "--vision-encoder=trained"
SCALE = 0.3
OFFLOAD = "--optimizer-cpu-offload"
# Transformers' names of the encoder's parameters. Qwen keeps its projectors, the mergers, inside it.
ENCODER_NAME = re.compile(r"model\.(vision_model\.|visual\.(?!.*merger))")


class Run(NamedTuple):
    processes: int
    family: str
    method: str
    flags: str = ""


RUNS = [
    Run(1, "smolvlm", "seq-kd", "--feature-cache-mb=9"),
    Run(1, "qwen3_vl", "opd-v", OFFLOAD),
    pytest.param(Run(2, "qwen3_vl", "opd-v", SHARDED), marks=pytest.mark.slow),
    pytest.param(Run(2, "smolvlm", "seq-kd", f"{SHARDED} {OFFLOAD}"), marks=pytest.mark.slow),
    pytest.param(Run(4, "qwen3_vl", "seq-kd", f"{TP} {PP} --feature-cache-mb=9"), marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def cases(tiny_model, tmp_path_factory):
    """For each family, a model with its rows and saved rollouts. Row 0 comes again after two updates."""
    return {
        family: parity.awkward_case(tmp_path_factory.mktemp("case"), tiny_model(family, True))
        for family in ("smolvlm", "qwen3_vl")
    }


@pytest.fixture(scope="module")
def folder_of(cases, request):
    def command_of(run, folder):
        own = TRAINED, f"--encoder-lr-scale={SCALE}", f"--method={run.method}", *run.flags.split()
        return [*cases[run.family].flags(folder), *own, *parity.FLAGS, "three_steps"]

    return batched_runs(request, command_of)


def scale_encoder_lr(plain: PlainTrainer):
    """Give the plain trainer an AdamW in which the encoder's parameters have their own rate."""
    defaults = plain.optimizer.defaults
    groups = []
    for name, weight in plain.trained.items():
        lr = defaults["lr"] * (SCALE if ENCODER_NAME.match(name) else 1)
        weight_decay = defaults["weight_decay"] if weight.dim() > 1 else 0
        groups.append({"params": [weight], "lr": lr, "weight_decay": weight_decay})
    assert len({group["lr"] for group in groups}) == 2
    plain.optimizer = torch.optim.AdamW(groups, eps=defaults["eps"])


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_three_steps_at_two_rates_agree_with_transformers(run, folder_of, cases):
    case = cases[run.family]
    plain = PLAIN[run.method](case.model, case.data, train_encoder=True, **parity.PLAIN_OPTIONS)
    scale_encoder_lr(plain)
    errors = parity.relative_errors(parity.run_outcome(folder_of(run)), parity.plain_outcome(case, plain))
    print(f"{run}: largest error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.parametrize(
    ("more", "teacher_passes"),
    [
        ("--method=seq-kd", 5),  # once a row
        ("--method=seq-kd --feature-cache-mb=0", 10),  # once a row and step
        ("--method=seq-kd --teacher-ema-rate=0.1", 20),  # to respond, and again to score
    ],
)
def test_only_a_frozen_teachers_features_are_reused(flags, tmp_path, more, teacher_passes):
    (tmp_path / "count.py").write_text(COUNTER)
    two_epochs = "--train-iters=2", "--global-batch-size=5"
    command = flags(tmp_path / "run", TRAINED, *two_epochs, *more.split(), "--plugin", tmp_path / "count.py")
    student_passes = 10
    assert Forked("train", *command).ends().split().count("encoded") == student_passes + teacher_passes


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--encoder-lr-scale=0.3", "--encoder-lr-scale has no effect without --vision-encoder trained"),
        (f"{TRAINED} --encoder-lr-scale=0", "--encoder-lr-scale must be"),
        (
            f"{TRAINED} --feature-cache-mb=9",
            "--feature-cache-mb has no effect .* unless the teacher is frozen",
        ),
    ],
)
def test_flags_without_an_effect_are_refused(flags, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        parse_settings(flags(tmp_path, *more.split()))
