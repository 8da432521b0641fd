"""`opdv diagnose`: before training, measure whether the crops carry signal."""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_opdv.cli import subjects
from megatron_opdv.config.flags import positive_int
from megatron_opdv.errors import RowError, RunError, UserError

if TYPE_CHECKING:
    from megatron_opdv.config.settings import ImageLimits
    from megatron_opdv.data.prompts import PromptBuilder
    from megatron_opdv.data.types import Prompt, Row
    from megatron_opdv.evaluation.diagnosis import Trajectory
    from megatron_opdv.rollout.embedded import EmbeddedEngine


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="opdv diagnose", description="Measure margins and attention ratios on the model's own responses."
    )
    parser.add_argument(
        "--hf-model", required=True, metavar="MODEL", help="hub name, model folder or run folder"
    )
    parser.add_argument("--data-path", required=True, type=Path, metavar="FILE")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/diagnosis"), metavar="DIR", help="default: runs/diagnosis"
    )
    parser.add_argument(
        "--limit", type=positive_int, default=64, metavar="N", help="random rows (default: 64)"
    )
    parser.add_argument("--rollouts-per-prompt", type=positive_int, default=8, metavar="N", help="default: 8")
    parser.add_argument("--positive-view", help="as in training (default: zoom, or the run's)")
    parser.add_argument("--negative-view", help="as in training (default: mask, or the run's)")
    parser.add_argument(
        "--layers", type=int, nargs="+", metavar="N", help="from 0 (default: all with softmax attention)"
    )
    parser.add_argument(
        "--bins", type=positive_int, default=5, metavar="N", help="margin intervals (default: 5)"
    )
    parser.add_argument("--seed", type=int, default=1234, help="default: 1234")
    subjects.add_subject_arguments(parser)
    parser.add_argument("--teacher-max-pixels", type=int, help="--max-pixels for the teachers' views")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    if args.weights and not subjects.is_run(args.hf_model):
        raise UserError("--weights has no effect, as --hf-model is no run folder")
    run = subjects.run_settings(args.hf_model)
    limits = subjects.limits_of(args, run)
    teacher_pixels = (
        run.get("teacher_max_pixels") if args.teacher_max_pixels is None else args.teacher_max_pixels
    )
    args.positive_view = args.positive_view or run.get("positive_view") or "zoom"
    args.negative_view = args.negative_view or run.get("negative_view") or "mask"

    from tqdm import tqdm

    from megatron_opdv.data.prompts import PromptBuilder
    from megatron_opdv.data.readers import open_rows
    from megatron_opdv.evaluation.diagnosis import diagnose, format_diagnosis
    from megatron_opdv.report.page import write_diagnosis

    rows = open_rows(args.data_path, args.box_format, args.column)
    chosen = sorted(random.Random(args.seed).sample(range(len(rows)), min(args.limit, len(rows))))
    with suppress(RowError):  # which is reported in its turn
        if not any(rows[index].images for index in chosen):
            rows.refuse_without_images(always=True)
    subjects.make_output(args.output)
    skip = subjects.skipper(args)
    trajectories: list[Trajectory] = []
    with subjects.open_model(args.hf_model, args) as model:
        from megatron_opdv.evaluation.attention import softmax_layers

        args.layers = softmax_layers(model.config, args.layers)
        longest = subjects.longest_prompt(model, args)
        student = teacher = PromptBuilder(model.folder, limits)
        if teacher_pixels is not None:
            teacher = _teacher_builder(model.folder, replace(limits, max_pixels=teacher_pixels))
        engine = None
        for index in tqdm(chosen, unit="row", disable=None):
            try:
                row = rows[index]
                prompts = _prompts(row, student, teacher, longest, args)
            except RowError as error:
                if skip is None:
                    raise
                skip(error)
                continue
            engine = engine or subjects.embedded_engine(model)
            trajectories += _measure(engine, row, prompts, student, args)
    if not trajectories:
        raise UserError(f"every row was skipped. Run `opdv data check {args.data_path}`.")

    settings = {
        "hf_model": args.hf_model,
        "data_path": str(args.data_path),
        "teacher_max_pixels": teacher_pixels,
    }
    for name in ("positive_view", "negative_view", "layers", "seed", "max_response_length"):
        settings[name] = getattr(args, name)
    found = {"settings": settings | asdict(limits), **diagnose(trajectories, args.bins)}
    print(format_diagnosis(found))
    subjects.write_json(args.output / "diagnosis.json", found)
    write_diagnosis(found, args.output / "diagnosis.html")
    print(f"\nThe figure is {args.output / 'diagnosis.html'}; every response is in diagnosis.json beside it.")


def _teacher_builder(folder: Path, limits: ImageLimits) -> PromptBuilder:
    from megatron_opdv.data.prompts import PromptBuilder

    try:
        return PromptBuilder(folder, limits)
    except UserError as error:
        raise UserError(str(error).replace("--max-pixels", "--teacher-max-pixels")) from None


def _prompts(
    row: Row, student: PromptBuilder, teacher: PromptBuilder, longest: int, args: argparse.Namespace
) -> dict[str, Prompt]:
    from megatron_opdv.data import views
    from megatron_opdv.evaluation.answering import build_prompt

    if not row.images:
        raise RowError(f"{row.where}: it has no image, so no attention ratio; pass --on-bad-row skip")
    sample = views.Sample(row)
    positive = views.positive_view(args.positive_view, sample)
    negative = views.negative_view(args.negative_view, sample, positive, args.seed, step=1)
    if positive.drop_fraction or negative.drop_fraction:
        raise UserError(
            "`opdv diagnose` cannot drop visual tokens, as prune does. Pass --negative-view mask."
        )
    return {
        "student": build_prompt(student, views.original_view(sample), row.where, longest),
        "positive": build_prompt(teacher, positive, row.where, longest),
        "negative": build_prompt(teacher, negative, row.where, longest),
    }


def _measure(
    engine: EmbeddedEngine,
    row: Row,
    prompts: dict[str, Prompt],
    builder: PromptBuilder,
    args: argparse.Namespace,
) -> Iterator[Trajectory]:
    from megatron_opdv.evaluation.attention import encode_images, read_responses
    from megatron_opdv.evaluation.diagnosis import Trajectory
    from megatron_opdv.rollout.protocol import Request, Sampling
    from megatron_opdv.scoring.answers import is_correct

    features = {"student": encode_images(engine.model, prompts["student"])}
    seed = random.Random(f"{args.seed}/{row.index}").getrandbits(62)
    request = Request(prompts["student"], seed, row.index, features=features["student"])
    (responses,) = engine.generate([request], Sampling(args.rollouts_per_prompt, args.max_response_length))
    ids = [response.token_ids for response in responses]
    readings = {
        role: read_responses(engine.model, prompt, ids, args.layers, features.get(role))
        for role, prompt in prompts.items()
    }
    for index, response in enumerate(ids):
        student, positive, negative = (
            readings[role][index].logprobs for role in ("student", "positive", "negative")
        )
        margins, text = positive - negative, builder.decode(response)
        if not math.isfinite((margins + student).sum().item()):
            raise RunError(f"{row.where}: the model's output is not finite. Use an earlier checkpoint.")
        yield Trajectory(
            row=row.index,
            response_ids=response,
            text=text,
            correct=None if row.answer is None else is_correct(text, row.answer, row.problem),
            margin=margins.mean().item(),
            weight=margins.clamp(min=0).mean().item(),
            trust_fraction=(margins > 0).float().mean().item(),
            teacher_gain=(positive - student).sum().item(),
            ratios={role: readings[role][index].ratio for role in readings},
        )
