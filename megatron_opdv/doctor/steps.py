"""Training steps of small random models against plain transformers, in one process and in several."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_opdv.distributed.device import prepare
from megatron_opdv.distributed.world import join_processes
from megatron_opdv.doctor.findings import FAILED, NOTE, OK, Finding, guarded
from megatron_opdv.models.kernels import compiled
from megatron_opdv.storage import read_records
from megatron_opdv.training.loop import train
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.verify import parity
from megatron_opdv.verify.cases import Case
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import TEACHER_SIZE, write_random_model

FAMILIES = ("qwen3_vl", "qwen3_5", "smolvlm", "qwen3_vl_moe", "qwen3_5_moe")
TOLERANCE = 1e-4
_TENSOR = "--tensor-model-parallel-size=2 --sequence-parallel"
_PIPELINE = "--pipeline-model-parallel-size=2 --micro-batch-size=1"
_DATA = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size=5000"
_EXPERTS, _CONTEXT = "--expert-model-parallel-size=2 --micro-batch-size=1", "--context-parallel-size=2"
_LAYOUTS = {
    2: [
        ("qwen3_vl", "DP2 with overlap and background saves", f"{_DATA} --async-save"),
        ("qwen3_vl", "TP2", _TENSOR),
        ("qwen3_vl", "PP2", _PIPELINE),
        ("qwen3_vl_moe", "EP2 with overlap", f"{_EXPERTS} {_DATA}"),
        ("qwen3_5", "CP2", _CONTEXT),
    ],
    4: [
        ("qwen3_vl", "TP2 × DP2 with overlap", f"{_TENSOR} {_DATA}"),
        ("qwen3_vl", "TP2 × PP2", f"{_TENSOR} {_PIPELINE}"),
        ("qwen3_5_moe", "EP2 × TP2", f"{_EXPERTS} {_TENSOR}"),
        ("qwen3_vl", "CP2 × TP2", f"{_CONTEXT} {_TENSOR}"),
    ],
}


def in_bf16() -> Iterator[Finding]:
    for family in FAMILIES:
        yield guarded(f"{family} step against transformers, bf16", partial(_bf16, family))
        yield guarded(f"{family} embedded sampler, bf16", partial(_sampler, family))
    adapters = "--lora-rank=4", "--lr=1e-2", "--lr-warmup-iters=0"
    yield guarded("qwen3_vl embedded sampler with adapters, bf16", partial(_sampler, "qwen3_vl", *adapters))
    if compiled.state.faults:
        yield Finding("their compiled functions", NOTE, " ".join(compiled.state.faults))
    elif compiled.compiles_on(prepare()):
        yield Finding("their compiled functions", OK, "each agrees with its plain form")


def in_float32() -> Iterator[Finding]:
    for family in FAMILIES:
        yield guarded(f"{family} steps against transformers, float32", partial(_float32, family, ""))
    offloaded = partial(_float32, "qwen3_vl", "--optimizer-cpu-offload")
    yield guarded("qwen3_vl steps against transformers, float32, offloaded", offloaded)
    taught = partial(_float32, "qwen3_vl", "--async-save", wider_teacher=True)
    yield guarded(
        "qwen3_vl steps against transformers, float32, a wider teacher and background saves", taught
    )


def in_ranks() -> Iterator[Finding]:
    # Not guarded: after one rank's error the others would wait for it.
    ranks = int(os.environ["WORLD_SIZE"])
    for family, name, flags in _LAYOUTS[ranks]:
        yield Finding(f"{family} steps against transformers, float32, {name}", *_float32(family, flags))
    sampling = "--global-batch-size=3", *_EXPERTS.split(), *[_CONTEXT] * (ranks > 2)
    yield Finding(
        f"qwen3_5_moe embedded sampler, bf16, EP2{' × CP2' * (ranks > 2)}",
        *_sampler("qwen3_5_moe", *sampling),
    )


@contextmanager
def _case(family: str, wide: bool) -> Iterator[tuple[Case, Path]]:
    """The first rank writes a model and data; every rank gets their paths, and a run folder."""
    join_processes(timedelta(minutes=2))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shared: list[Any] = [None, folder / "run"]
        if dist.get_rank() == 0:
            model = write_random_model(folder / "model", family, tied=True)
            shared[0] = (parity.wide_case if wide else parity.awkward_case)(folder / "data", model)
        dist.broadcast_object_list(shared)
        yield shared[0], shared[1]


def _train(case: Case, run: Path, *flags: str) -> str:
    settings = parse_settings([*case.flags(run), *parity.FLAGS, "--vision-encoder=trained", *flags])
    train(settings)
    return f"{settings.layout.transformer_impl} layers"


def _plain(
    case: Case, dtype: torch.dtype, device: str, by_margin: bool, teacher: Path | None = None
) -> parity.Outcome:
    options = {
        "train_encoder": True,
        "teacher": teacher,
        "dtype": dtype,
        "device": device,
        **parity.PLAIN_OPTIONS,
    }
    plain = PlainTrainer(case.model, case.data, **options)  # type: ignore[arg-type]
    plain.by_margin = by_margin
    return parity.plain_outcome(case, plain)


def _float32(family: str, flags: str, wider_teacher: bool = False) -> tuple[str, str]:
    with _case(family, wide=False) as (case, run):
        teacher = (
            write_random_model(run.with_name("teacher"), family, size=TEACHER_SIZE) if wider_teacher else None
        )
        more = [f"--teacher-hf-model={teacher}"] * wider_teacher
        layers = _train(case, run, "--recompute-granularity=full", *flags.split(), *more)
        if dist.get_rank():
            return OK, ""
        errors = parity.relative_errors(
            parity.run_outcome(run), _plain(case, torch.float32, "cpu", True, teacher)
        )
    if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if not error <= TOLERANCE]:
        return FAILED, f"{layers}; relative error above {TOLERANCE}: {', '.join(wrong[:5])}"
    return OK, f"{layers}; largest relative error {max(errors.values()):.1e}"


def _bf16(family: str) -> tuple[str, str]:
    """Uses vision-opd: in bf16, OPD-V's margins change a few tokens' weights, which hides other errors."""
    with _case(family, wide=True) as (case, run):
        layers = _train(case, run, "--bf16", "--method=vision-opd")
        exact = _plain(case, torch.float32, "cpu", False)
        rounded = _plain(case, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu", False)
        ours, theirs = (parity.gradient_error(each, exact) for each in (parity.run_outcome(run), rounded))
    detail = f"{layers}; gradients are {ours:.3f} from float32's, and transformers' own {theirs:.3f}"
    return OK if ours < 1.5 * theirs else FAILED, detail


def _sampler(family: str, *more: str) -> tuple[str, str]:
    with _case(family, wide=True) as (case, run):
        flags = [flag for flag in case.flags(run) if not flag.startswith("--replay")]
        sizes = "--train-iters=2", "--global-batch-size=4", "--max-response-length=8"
        train(parse_settings([*flags, *sizes, "--bf16", *more]))  # which stops if the sampler drifts
        if dist.get_rank():
            return OK, ""
        gaps = [line["rollout_logprob_gap"] for line in read_records(run / "metrics.jsonl")]
    return OK, f"its log-probabilities are {max(gaps):.3f} from the trainer's"
