"""Training steps of small random models against plain transformers, in one process and in several.

The "embedded sampler" is the in-process generation engine. A `Case` is a model, data rows and fixed
responses on disk, which both our trainer and the plain one (`PlainTrainer`) can replay. A "family" is a
supported model architecture.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.distributed.device import prepare
from megatron_opdv.distributed.world import join_processes
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, CheckResult, Finding, guarded
from megatron_opdv.models.families.registry import family_names
from megatron_opdv.models.kernels import compiled
from megatron_opdv.storage import read_records
from megatron_opdv.training.loop import train
from megatron_opdv.verify import parity
from megatron_opdv.verify.cases import Case
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import TEACHER_SIZE, write_random_model

FAMILIES = tuple(family_names())
TOLERANCE = 1e-4  # the largest relative error of a float32 step

_TENSOR = ["--tensor-model-parallel-size=2", "--sequence-parallel"]
_PIPELINE = ["--pipeline-model-parallel-size=2", "--micro-batch-size=1"]
_EXPERTS = ["--expert-model-parallel-size=2", "--micro-batch-size=1"]
_CONTEXT = ["--context-parallel-size=2"]
_OVERLAP = [
    "--use-distributed-optimizer",
    "--overlap-grad-reduce",
    "--overlap-param-gather",
    "--ddp-bucket-size=5000",
]
# For each number of ranks, the layouts to try: a family, the layout's name in the table, and its flags.
_LAYOUTS = {
    2: [
        ("qwen3_vl", "DP2 with overlap and background saves", [*_OVERLAP, "--async-save"]),
        ("qwen3_vl", "TP2", _TENSOR),
        ("qwen3_vl", "PP2", _PIPELINE),
        ("qwen3_vl_moe", "EP2 with overlap", _EXPERTS + _OVERLAP),
        ("qwen3_5", "CP2", _CONTEXT),
    ],
    4: [
        ("qwen3_vl", "TP2 × DP2 with overlap", _TENSOR + _OVERLAP),
        ("qwen3_vl", "TP2 × PP2", _TENSOR + _PIPELINE),
        ("qwen3_5_moe", "EP2 × TP2", _EXPERTS + _TENSOR),
        ("qwen3_vl", "CP2 × TP2", _CONTEXT + _TENSOR),
    ],
}


def in_bf16() -> Iterator[Finding]:
    """Check each family's training step and embedded sampler in bf16, and what was compiled for them."""
    for family in FAMILIES:
        yield guarded(f"{family} step against transformers, bf16", partial(_check_bf16, family))
        yield guarded(f"{family} embedded sampler, bf16", partial(_check_sampler, family))

    with_adapters = partial(_check_sampler, "qwen3_vl", "--lora-rank=4", "--lr=1e-2", "--lr-warmup-iters=0")
    yield guarded("qwen3_vl embedded sampler with adapters, bf16", with_adapters)

    if compiled.state.faults:
        yield Finding("their compiled functions", NOTE, " ".join(compiled.state.faults))
    elif compiled.compiles_on(prepare()):
        yield Finding("their compiled functions", OK, "each agrees with its plain form")


def in_float32() -> Iterator[Finding]:
    """Check each family's training steps in float32, then an offloaded optimizer and a separate teacher."""
    for family in FAMILIES:
        yield guarded(_float32_name(family), partial(_check_float32, family))

    offloaded = partial(_check_float32, "qwen3_vl", "--optimizer-cpu-offload")
    yield guarded(f"{_float32_name('qwen3_vl')}, offloaded", offloaded)

    with_teacher = partial(_check_float32, "qwen3_vl", "--async-save", wider_teacher=True)
    yield guarded(f"{_float32_name('qwen3_vl')}, a wider teacher and background saves", with_teacher)


def in_ranks() -> Iterator[Finding]:
    """As one of torchrun's 2 or 4 ranks, check the parallel layouts of that size, and then the sampler."""
    # Not guarded: after one rank's error the others would wait for it.
    ranks = int(os.environ["WORLD_SIZE"])
    for family, layout, flags in _LAYOUTS[ranks]:
        verdict, detail = _check_float32(family, *flags)
        yield Finding(f"{_float32_name(family)}, {layout}", verdict, detail)

    layout = "EP2"
    flags = ["--global-batch-size=3", *_EXPERTS]
    if ranks > 2:
        layout += " × CP2"
        flags += _CONTEXT
    verdict, detail = _check_sampler("qwen3_5_moe", *flags)
    yield Finding(f"qwen3_5_moe embedded sampler, bf16, {layout}", verdict, detail)


def _float32_name(family: str) -> str:
    return f"{family} steps against transformers, float32"


def _check_float32(family: str, *flags: str, wider_teacher: bool = False) -> CheckResult:
    """Train in float32 with `flags`, and compare the losses, gradients and weights with transformers'.

    Only rank 0 compares. With `wider_teacher`, the teacher is a frozen model of another size.
    """
    with _shared_case(family, parity.awkward_case) as (case, run):
        teacher = None
        if wider_teacher:
            teacher = write_random_model(run.with_name("teacher"), family, size=TEACHER_SIZE)
            flags = (*flags, f"--teacher-hf-model={teacher}")
        layers = _train(case, run, "--recompute-granularity=full", *flags)
        if dist.get_rank() != 0:
            return OK, ""
        ours = parity.run_outcome(run)
        reference = _train_plain(case, torch.float32, "cpu", by_margin=True, teacher=teacher)
        errors = parity.relative_errors(ours, reference)

    # A NaN fails every comparison, so it counts as too large here.
    too_large = [f"{name} {error:.1e}" for name, error in errors.items() if not error <= TOLERANCE]
    if too_large:
        return FAILED, f"{layers}; relative error above {TOLERANCE}: {', '.join(too_large[:5])}"
    return OK, f"{layers}; largest relative error {max(errors.values()):.1e}"


def _check_bf16(family: str) -> CheckResult:
    """Check that our bf16 gradients have under 1.5 times the error of transformers' bf16 gradients.

    Both errors are against transformers in float32. The method is Vision-OPD, which weights all tokens
    alike. OPD-V weights a token by the difference of two teachers' log-probabilities. Rounding to bf16
    changes a few of those weights, which would hide other errors.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with _shared_case(family, parity.wide_case) as (case, run):
        layers = _train(case, run, "--bf16", "--method=vision-opd")
        plain_float32 = _train_plain(case, torch.float32, "cpu", by_margin=False)
        plain_bf16 = _train_plain(case, torch.bfloat16, device, by_margin=False)
        ours = parity.gradient_error(parity.run_outcome(run), plain_float32)
        theirs = parity.gradient_error(plain_bf16, plain_float32)
    verdict = OK if ours < 1.5 * theirs else FAILED
    return verdict, f"{layers}; gradients are {ours:.3f} from float32's, and transformers' own {theirs:.3f}"


def _check_sampler(family: str, *flags: str) -> CheckResult:
    """Train two bf16 steps on responses that the embedded sampler draws, not on the case's fixed ones.

    It always returns OK, with the larger of the steps' mean gaps between the sampler's and the trainer's
    log-probabilities. The check itself is in the trainer, which raises if that gap is too large.
    """
    with _shared_case(family, parity.wide_case) as (case, run):
        case_flags = [flag for flag in case.flags(run) if not flag.startswith("--replay")]
        sizes = ["--train-iters=2", "--global-batch-size=4", "--max-response-length=8"]
        train(parse_settings([*case_flags, *sizes, "--bf16", *flags]))
        if dist.get_rank() != 0:
            return OK, ""
        gaps = [metrics["rollout_logprob_gap"] for metrics in read_records(run / "metrics.jsonl")]
    return OK, f"its log-probabilities are {max(gaps):.3f} from the trainer's"


@contextmanager
def _shared_case(family: str, write_case: Callable[[Path, Path], Case]) -> Iterator[tuple[Case, Path]]:
    """Have rank 0 write a random model and its data. Every rank gets that case, and a run folder's path."""
    join_processes(timedelta(minutes=2))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        message: list[Any] = [None, None]  # the case and the run folder, which rank 0 broadcasts
        if dist.get_rank() == 0:
            model = write_random_model(folder / "model", family, tied=True)
            message = [write_case(folder / "data", model), folder / "run"]
        dist.broadcast_object_list(message)
        case, run = message
        yield case, run


def _train(case: Case, run: Path, *flags: str) -> str:
    """Train on `case` with our trainer, in the folder `run`. Return whose layers it used, for the table."""
    settings = parse_settings([*case.flags(run), *parity.FLAGS, "--vision-encoder=trained", *flags])
    train(settings)
    return f"{settings.layout.transformer_impl} layers"


def _train_plain(
    case: Case, dtype: torch.dtype, device: str, by_margin: bool, teacher: Path | None = None
) -> parity.Outcome:
    """Train on `case` with plain transformers, and return the losses, gradients and weights.

    A teacher is distilled into the student on the case's stored responses.

    Args:
        by_margin: True is the method OPD-V, which weights each token by how much likelier the teacher finds
            it on the image's crop than on the masked crop. False is Vision-OPD, which weights all alike.
        teacher: The folder of a frozen teacher. With None the teacher is the student's moving average.
    """
    options: dict[str, Any] = parity.PLAIN_OPTIONS
    plain = PlainTrainer(
        case.model, case.data, train_encoder=True, teacher=teacher, dtype=dtype, device=device, **options
    )
    plain.by_margin = by_margin
    return parity.plain_outcome(case, plain)
