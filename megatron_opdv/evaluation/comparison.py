"""The work of `opdv eval`: each model answers each question set, and the answers are graded and compared."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from megatron_opdv.checkpoint.folders import require_latest
from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.data.split_names import HELD_OUT, TRAINING
from megatron_opdv.data.types import Prompt
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.answering import REQUESTS_A_CALL, answer_all, longest_length
from megatron_opdv.evaluation.benchmarks import open_benchmark
from megatron_opdv.evaluation.held_out import held_out_rows
from megatron_opdv.evaluation.judge import Judge, needs_judge
from megatron_opdv.evaluation.output import make_output, open_journal, write_json
from megatron_opdv.evaluation.questions import QuestionSet, digest, file_name, from_rows
from megatron_opdv.evaluation.results import Comparison, Graded, summarise
from megatron_opdv.migrations.evaluation import find_earlier_responses
from megatron_opdv.models.hub import HfModel, find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.scoring.answers import grade_any
from megatron_opdv.storage import EVALUATION, Record


@dataclass(frozen=True)
class EvalOptions(loading.ModelOptions):
    hf_model: Sequence[str]
    runs: Sequence[str]  # those of `hf_model` that are run folders
    benchmarks: Mapping[str, Path | None]  # each with its downloaded copy
    data_path: Sequence[Path]
    split: str | None
    limit: int | None
    prompts: str
    judge: Judge | None
    servers: ServerOptions | None


def compare_models(options: EvalOptions) -> Comparison:
    """Write each model's responses with their verdicts, its unread.json, and results.json."""
    sets = [questions.limited(options.limit) for questions in _open_sets(options)]
    make_output(options.output)
    if options.judge:
        options.judge.check()
    for name in options.hf_model:  # find a misspelt name now, not after the first model has run
        loading.run_settings(name) if name in options.runs else find_model(name)
    graded, folders, unread = {}, {}, {}
    for name in options.hf_model:
        with loading.open_model(name, options) as model, ExitStack() as stack:
            folders[name], graded[name] = _evaluate(name, model, sets, options, stack)
    summary = summarise(sets, graded)
    for name, folder in folders.items():
        summary["models"][name]["folder"] = folder.name
        unread[name] = [
            {"set": questions.name} | {k: record.get(k) for k in ("row", "problem", "answer", "response")}
            for questions, one in zip(sets, graded[name], strict=True)
            for record in one.unread(questions.questions)
        ]
        write_json(folder / "unread.json", EVALUATION.stamp({"unread": unread[name]}))
    write_json(options.output / "results.json", summary)
    return Comparison(sets, graded, summary, unread)


def _open_sets(options: EvalOptions) -> list[QuestionSet]:
    sets = [open_benchmark(name, copy, options.prompts) for name, copy in options.benchmarks.items()]
    if options.split:  # of all the paths together, as in training
        rows = options.open_rows(options.data_path, TRAINING)
        held_out = held_out_rows(rows, options.split, options.hf_model, options.runs)
        return [*sets, from_rows(rows, options.skip, held_out)]
    for path in dict.fromkeys(options.data_path):
        new = from_rows(options.open_rows([path], HELD_OUT), options.skip)
        if any(new.name == other.name for other in sets):
            new = replace(new, name=f"{new.name}-{digest([str(path)])[:4]}", title=str(path))
        sets.append(new)
    return sets


def _evaluate(
    name: str, model: HfModel, sets: Sequence[QuestionSet], options: EvalOptions, stack: ExitStack
) -> tuple[Path, list[Graded]]:
    # A model that is compared with a run is asked as that run is.
    run = name if name in options.runs else next(iter(options.runs), name)
    limits, chat = options.limits_for(run), options.chat_for(run)
    builder, servers = load_prompt_builder(model.folder, limits, chat), options.servers
    processor = [str(builder.processor.chat_template), builder.processor.image_processor.to_json_string()]
    # The folder's name hashes all that decides a response, so no response is reused under other settings.
    identity = {
        "weights": model.fingerprint,
        "processor": digest(processor),
        "engine": _engine_name(servers),
        "max_response_length": options.max_response_length,
        **asdict(limits),
        **{key: value for key, value in asdict(chat).items() if value},
    }
    batch_size = servers.concurrency * len(servers.urls) if servers else REQUESTS_A_CALL
    folder = _folder(name, identity, options)
    if not folder.exists():
        folder_of = partial(_folder, name, options=options)
        earlier = find_earlier_responses(name, identity, folder_of, partial(_weight_files, name, model))
        if earlier:
            folder = earlier.folder
            identity = earlier.identity
        if earlier and not earlier.batched:
            batch_size = 1
            note = f"{name}: goes on one row at a time, as it began; a new --output is faster"
            print(note, file=sys.stderr)
    write_json(folder / "settings.json", EVALUATION.stamp({"model": name, **identity}))
    print(f"{name}: responses in {folder}", file=sys.stderr)
    longest = options.longest_prompt(model)
    engines: list[Engine] = []

    def start(prompt: Prompt) -> Engine:
        if not servers:
            return loading.embedded_engine(model)
        from megatron_opdv.rollout.vllm.engine import VllmEngine

        # Check the servers' length limit now, not hours later at the first large image.
        length = longest_length(sets, builder, longest) + options.max_response_length
        # A run's servers were started on its base model. Once a run is named, every model is pushed.
        push = bool(options.runs) and servers.push != "off"
        served = find_model(loading.run_settings(name).get("hf_model", model.name)) if push else model
        engine = VllmEngine(servers, served, builder, push_dir=options.output if push else None)
        engine.check(prompt, length)
        if push:
            engine.update_weights(_tensors(model), 0)
        return engine

    def engine(prompt: Prompt) -> Engine:
        if not engines:
            engines.append(stack.enter_context(closing(start(prompt))))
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
                max_tokens=options.max_response_length,
                longest_prompt=longest,
                batch_size=batch_size,
                keep_pixels=not servers,
                skip=options.skip,
            )
            graded.append(one := _grade(questions, journal.records, options.judge, path))
            journal.finish({q.row: one.marks(q) for q in questions.questions if q.row in one.records})
    return folder, graded


def _folder(name: str, identity: Record, options: EvalOptions) -> Path:
    return options.output / f"{file_name(Path(name).resolve().name)}-{digest([identity])[:8]}"


def _weight_files(name: str, model: HfModel) -> list[Path]:
    """Return the files that hold the weights of --hf-model `name`: for a run, its checkpoint's."""
    if loading.is_run(name):
        return list(require_latest(Path(name)).path.iterdir())
    return list(model.tensor_files.values())


def _engine_name(servers: ServerOptions | None) -> str:
    if not servers:
        return f"embedded in batches, {loading.device_and_dtype()[1]}"
    # Without a push the servers' weights are unknown. The time makes the name new, so nothing resumes.
    return f"vllm as it was at {datetime.now(UTC).isoformat()}" if servers.push == "off" else "vllm"


def _tensors(model: HfModel) -> Iterator[tuple[str, Any]]:
    from safetensors import safe_open

    for key, path in model.tensor_files.items():
        with safe_open(path, "pt") as file:
            yield key, file.get_tensor(key)


def _grade(questions: QuestionSet, records: dict[int, Record], judge: Judge | None, path: Path) -> Graded:
    answered = [question for question in questions.questions if question.row in records]
    responses = {question.row: records[question.row]["response"] for question in answered}
    verdicts = {q.row: grade_any(responses[q.row], q.answers, q.problem, q.options) for q in answered}
    doubtful = [q for q in answered if needs_judge(q, responses[q.row], verdicts[q.row])]
    if judge is None or not doubtful:
        return Graded(records, verdicts)
    with open_journal(path.with_suffix(f".judge-{digest([judge.model])[:8]}.jsonl"), reply=str) as journal:
        judged = judge.judge_all(doubtful, responses, journal)
    return Graded(records, verdicts | judged, judged=sum(verdict is True for verdict in judged.values()))
