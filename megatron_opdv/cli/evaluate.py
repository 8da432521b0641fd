"""`opdv eval`: score models on the paper's benchmarks, or on data files."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_opdv.cli import subjects
from megatron_opdv.config.flags import given_in, positive_int
from megatron_opdv.config.servers import add_server_arguments, server_options
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.benchmarks import BENCHMARKS, open_benchmark
from megatron_opdv.evaluation.journal import open_journal
from megatron_opdv.evaluation.questions import QuestionSet, digest, file_name, open_data_file
from megatron_opdv.evaluation.results import Graded, format_results, summarise
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.scoring.answers import grade
from megatron_opdv.storage import EVALUATION

if TYPE_CHECKING:
    from megatron_opdv.data.prompts import PromptBuilder
    from megatron_opdv.data.types import Prompt
    from megatron_opdv.evaluation.judge import Judge
    from megatron_opdv.rollout.protocol import Engine


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="opdv eval", description="Score models. Every response is kept, and the same command resumes."
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--hf-model",
        required=True,
        metavar="MODEL",
        **many,
        help="hub names, model folders or run folders; each is compared with the first",
    )
    parser.add_argument(
        "--benchmark",
        metavar="NAME[=COPY]",
        **many,
        help=f"of {', '.join(BENCHMARKS)} (default: all, unless --data-path is given)",
    )
    parser.add_argument("--data-path", type=Path, metavar="FILE", **many, help="data files with answers")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/eval"), metavar="DIR", help="default: runs/eval"
    )
    parser.add_argument("--limit", type=positive_int, metavar="N", help="a fixed sample of N questions a set")
    parser.add_argument(
        "--prompts",
        choices=("authors", "paper"),
        default="authors",
        help="each benchmark's own (default), or those of the OPD-V paper's code",
    )
    parser.add_argument("--judge-url", metavar="URL", help="an OpenAI-compatible API, for open answers")
    parser.add_argument("--judge-model", metavar="NAME", help="its model; the key is read from JUDGE_API_KEY")
    subjects.add_subject_arguments(parser)
    add_server_arguments(parser)
    args = parser.parse_args(argv)
    args.servers = server_options(given_in(args))
    args.runs = [name for name in args.hf_model if subjects.is_run(name)]
    mistakes = {
        "--judge-url and --judge-model go together": bool(args.judge_url) != bool(args.judge_model),
        "--weights has no effect, as no --hf-model is a run folder": args.weights and not args.runs,
        "--hf-model names a model twice": len(set(args.hf_model)) < len(args.hf_model),
    }
    for mistake in filter(mistakes.get, mistakes):
        raise UserError(mistake)
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    sets = [questions.limited(args.limit) for questions in _open_sets(args)]
    subjects.make_output(args.output)
    judge = None
    if args.judge_url:
        from megatron_opdv.evaluation.judge import Judge

        judge = Judge(args.judge_url, args.judge_model)
        judge.check()
    for name in args.hf_model:  # a misspelt second model must not show only after the first has run
        subjects.run_settings(name) if name in args.runs else find_model(name)

    graded, folders = {}, {}
    for name in args.hf_model:
        with subjects.open_model(name, args) as model, ExitStack() as stack:
            folders[name], graded[name] = _evaluate(name, model, sets, judge, args, stack)
    summary = summarise(sets, graded)
    for name, model_summary in summary["models"].items():
        model_summary["folder"] = folders[name].name
        unread = [
            (s, record)
            for s, one in zip(sets, graded[name], strict=True)
            for record in one.unread(s.questions)
        ]
        listed = [
            {"set": s.name} | {k: record.get(k) for k in ("row", "problem", "answer", "response")}
            for s, record in unread
        ]
        subjects.write_json(
            folders[name] / "unread.json", {"format_version": EVALUATION.version, "unread": listed}
        )
        if unread:
            print(
                f"{name}: {len(unread)} unread, counted as wrong; all are in {folders[name] / 'unread.json'}"
            )
        for questions, record in unread[:3]:
            print(f"  {questions.name}, row {record['row']}: {record['response'][-120:]!r}")
    subjects.write_json(args.output / "results.json", summary)
    print(f"\n{format_results(summary)}\n\nResponses and results.json are in {args.output}")


def _open_sets(args: argparse.Namespace) -> Iterator[QuestionSet]:
    copies = {}
    for entry in args.benchmark or ([] if args.data_path else BENCHMARKS):
        name, _, copy = entry.partition("=")
        if name not in BENCHMARKS:
            raise UserError(
                f"--benchmark {name} is unknown. Choose from {', '.join(BENCHMARKS)}, or use --data-path."
            )
        if name in copies:
            raise UserError(f"--benchmark names {name} twice")
        copies[name] = Path(copy).expanduser() if copy else None
    for name, folder in copies.items():
        yield open_benchmark(name, folder, args.prompts)
    names = set(copies)
    for path in dict.fromkeys(args.data_path):
        questions = open_data_file(path, args.box_format, subjects.skipper(args), args.column)
        if questions.name in names:
            questions = replace(
                questions, name=f"{questions.name}-{digest([str(path)])[:4]}", title=str(path)
            )
        names.add(questions.name)
        yield questions


def _evaluate(
    name: str,
    model: HfModel,
    sets: Sequence[QuestionSet],
    judge: Judge | None,
    args: argparse.Namespace,
    stack: ExitStack,
) -> tuple[Path, list[Graded]]:
    from megatron_opdv.data.prompts import PromptBuilder
    from megatron_opdv.evaluation.answering import answer_all

    # A model that is compared with a run sees the images as that run does.
    source = name if name in args.runs else next(iter(args.runs), name)
    limits = subjects.limits_of(args, subjects.run_settings(source))
    builder = PromptBuilder(model.folder, limits)
    # All that decides a response names the folder, so a response is never taken for another model's.
    identity = {
        "weights": model.fingerprint,
        "processor": digest(
            [str(builder.processor.chat_template), builder.processor.image_processor.to_json_string()]
        ),
        "engine": _engine_name(args),
        "max_response_length": args.max_response_length,
        **asdict(limits),
    }
    folder = args.output / f"{file_name(Path(name).resolve().name)}-{digest([identity])[:8]}"
    subjects.write_json(
        folder / "settings.json", {"format_version": EVALUATION.version, "model": name, **identity}
    )
    print(f"{name}: responses in {folder}", file=sys.stderr)
    engines: list[Engine] = []

    def engine(prompt: Prompt) -> Engine:
        if not engines:
            engines.append(_start_engine(name, model, builder, prompt, sets, args))
            stack.callback(engines[0].close)
        return engines[0]

    graded = []
    for questions in sets:
        path = folder / f"{questions.name}-{questions.fingerprint[:8]}.jsonl"
        with open_journal(path, response=str, truncated=bool) as journal:
            answer_all(
                questions,
                journal,
                builder,
                engine,
                max_tokens=args.max_response_length,
                longest_prompt=subjects.longest_prompt(model, args),
                batch_size=args.servers.concurrency * len(args.servers.urls) if args.servers else 1,
                keep_pixels=not args.servers,
                skip=subjects.skipper(args),
            )
        graded.append(_grade(questions, journal.records, judge, path))
    return folder, graded


def _engine_name(args: argparse.Namespace) -> str:
    if not args.servers:
        return f"embedded, {subjects.embedded_place()[1]}"
    if args.servers.push == "off":  # nothing says which weights it holds, so nothing may be resumed
        return f"vllm as it was at {datetime.now(UTC).isoformat()}"
    return "vllm"


def _start_engine(
    name: str,
    model: HfModel,
    builder: PromptBuilder,
    prompt: Prompt,
    sets: Sequence[QuestionSet],
    args: argparse.Namespace,
) -> Engine:
    if not args.servers:
        return subjects.embedded_engine(model)
    from safetensors import safe_open

    from megatron_opdv.evaluation.answering import longest_length
    from megatron_opdv.rollout.vllm.engine import VllmEngine

    # Now, not hours later at the first large image.
    length = longest_length(sets, builder, subjects.longest_prompt(model, args)) + args.max_response_length
    if not args.runs or args.servers.push == "off":
        engine = VllmEngine(args.servers, model, builder)
        engine.check(prompt, length)
        return engine

    def tensors() -> Iterator[tuple[str, Any]]:
        for key, path in model.tensor_files.items():
            with safe_open(path, "pt") as file:
                yield key, file.get_tensor(key)

    # The servers were started on the run's base model. Beside a run, every model is pushed.
    served = find_model(subjects.run_settings(name).get("hf_model", model.name))
    engine = VllmEngine(args.servers, served, builder, push_dir=args.output)
    engine.check(prompt, length)
    engine.update_weights(tensors(), 0)
    return engine


def _grade(
    questions: QuestionSet, records: dict[int, dict[str, Any]], judge: Judge | None, path: Path
) -> Graded:
    answered = [question for question in questions.questions if question.row in records]
    responses = {question.row: records[question.row]["response"] for question in answered}
    verdicts = {q.row: grade(responses[q.row], q.answer, q.problem, q.options) for q in answered}
    doubtful = [q for q in answered if not q.options and not verdicts[q.row] and responses[q.row].strip()]
    if judge is None or not doubtful:
        return Graded(records, verdicts)
    with open_journal(path.with_suffix(f".judge-{digest([judge.model])[:8]}.jsonl"), reply=str) as journal:
        judged = judge.judge_all(doubtful, responses, journal)
    return Graded(records, verdicts | judged, judged=sum(verdict is True for verdict in judged.values()))
