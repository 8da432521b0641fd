"""The work of `opdv eval`: each model answers each question set, and the answers are graded and compared.

A question set is a benchmark or a data file. A journal is the file of one model's responses to one set. A
response is "unread" if no single answer can be told from it. A "run" is the folder of a training run, and its
adapters are LoRA weights.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from pathlib import Path

from megatron_opdv.data.split_names import HELD_OUT, TRAINING
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.benchmarks import open_benchmark
from megatron_opdv.evaluation.held_out import held_out_rows
from megatron_opdv.evaluation.judge import Judge, needs_judge
from megatron_opdv.evaluation.options import EvalOptions
from megatron_opdv.evaluation.output import Journal, make_output, open_journal, write_json
from megatron_opdv.evaluation.questions import QuestionSet, digest, from_rows
from megatron_opdv.evaluation.responses import Responder
from megatron_opdv.evaluation.results import Comparison, Graded, summarise
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.scoring.answers import grade_any
from megatron_opdv.storage import EVALUATION, Record


def compare_models(options: EvalOptions) -> Comparison:
    """Score every model on every set, and compare each with the first.

    Under --output it writes results.json and, for each model, the responses with their verdicts and
    unread.json. Responses that are already there are reused.
    """
    sets = [question_set.limited(options.limit) for question_set in _open_sets(options)]
    make_output(options.output)
    judge = None
    if options.judge_url and options.judge_model:
        judge = Judge(options.judge_url, options.judge_model)
        judge.check()
    for name in options.hf_model:  # find a misspelt name now, not after the first model has run
        if name in options.runs:
            loading.run_settings(name)
        else:
            find_model(name)

    folders = {}
    graded = {}
    for name in options.hf_model:
        folders[name], graded[name] = _evaluate(name, sets, options, judge)

    summary = summarise(sets, graded)
    unread = {}
    for name, folder in folders.items():
        summary["models"][name]["folder"] = folder.name
        unread[name] = _unread_responses(sets, graded[name])
        write_json(folder / "unread.json", EVALUATION.stamp({"unread": unread[name]}))
    write_json(options.output / "results.json", summary)
    return Comparison(sets, graded, summary, unread)


def _open_sets(options: EvalOptions) -> list[QuestionSet]:
    """Open the benchmarks, and then each --data-path as a set of its own.

    With --split, all the paths give one set instead: their held-out rows that no model has trained on.
    """
    sets = [open_benchmark(name, copy, options.prompts) for name, copy in options.benchmarks.items()]
    if options.split:  # it divides all the paths together, as in training, so they make one set
        rows = options.open_rows(options.data_path, TRAINING)
        held_out = held_out_rows(rows, options.split, options.hf_model, options.runs)
        sets.append(from_rows(rows, options.skip, held_out))
        return sets
    for path in dict.fromkeys(options.data_path):
        question_set = from_rows(options.open_rows([path], HELD_OUT), options.skip)
        if any(question_set.name == other.name for other in sets):
            unique_name = f"{question_set.name}-{digest([str(path)])[:4]}"
            question_set = replace(question_set, name=unique_name, title=str(path))
        sets.append(question_set)
    return sets


def _evaluate(
    name: str, sets: Sequence[QuestionSet], options: EvalOptions, judge: Judge | None
) -> tuple[Path, list[Graded]]:
    """Have the model `name` answer every set. Return the folder of its responses, and each set's verdicts."""
    # Rounding a merged model to 4 bits would lose most of what its adapters have learnt.
    # So under --load-in-4bit a run's base model is opened, and its adapters are applied unmerged.
    adapters = loading.adapter_checkpoint(name) if options.load_in_4bit else None
    opened: AbstractContextManager[HfModel]
    if adapters:
        opened = nullcontext(loading.frozen_model(adapters))
    else:
        opened = loading.open_model(name, options.output, options.weights)

    graded = []
    with opened as model, closing(Responder(name, model, sets, options, adapters)) as responder:
        for question_set in sets:
            with responder.answer(question_set) as journal:
                graded.append(_grade(question_set, journal, judge))
    return responder.folder, graded


def _grade(question_set: QuestionSet, journal: Journal, judge: Judge | None) -> Graded:
    """Grade the stored responses to a question set, write the verdicts into their journal, and close it.

    The scoring rule goes first. The LLM `judge`, if there is one, gets the responses that the rule cannot
    read, and the open answers that it calls wrong.
    """
    answered = [question for question in question_set.questions if question.row in journal.records]
    responses = {}
    verdicts = {}
    for_judge = []
    for question in answered:
        response = journal.records[question.row]["response"]
        verdict = grade_any(response, question.answers, question.problem, question.options)
        responses[question.row] = response
        verdicts[question.row] = verdict
        if needs_judge(question, response, verdict):
            for_judge.append(question)

    judge_verdicts = {}
    if judge and for_judge:
        path = journal.path.with_suffix(f".judge-{digest([judge.model])[:8]}.jsonl")
        with open_journal(path, reply=str) as replies:
            judge_verdicts = judge.judge_all(for_judge, responses, replies)
    accepted = sum(verdict is True for verdict in judge_verdicts.values())

    graded = Graded(journal.records, verdicts | judge_verdicts, judged=accepted)
    journal.finish({question.row: graded.verdict_fields(question) for question in answered})
    return graded


def _unread_responses(sets: Sequence[QuestionSet], graded_sets: Sequence[Graded]) -> list[Record]:
    """Return the entries of one model's unread.json: the responses that give no single clear answer."""
    entries = []
    for question_set, graded in zip(sets, graded_sets, strict=True):
        for record in graded.unread(question_set.questions):
            fields = {key: record.get(key) for key in ("row", "problem", "answer", "response")}
            entries.append({"set": question_set.name, **fields})
    return entries
