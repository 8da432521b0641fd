"""The work of `opdv diagnose`: draws responses, scores them after each view, and answers on two of them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice

from tqdm import tqdm

from megatron_opdv.data import views
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.split_names import TRAINING
from megatron_opdv.data.types import Prompt, Row, RowSource
from megatron_opdv.errors import RowError, RunError, UserError
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.answering import REQUESTS_A_CALL, build_prompt
from megatron_opdv.evaluation.diagnosis.figures import Trajectory, diagnose
from megatron_opdv.evaluation.diagnosis.verdict import Answers, is_blank
from megatron_opdv.evaluation.output import make_output, write_json
from megatron_opdv.models.hub import HfModel, load_prompt_builder
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.scoring.answers import same_answer, solves
from megatron_opdv.storage import Record

type Drawn = dict[int, list[tuple[int, ...]]]  # the responses' token ids, by row


@dataclass(frozen=True)
class DiagnoseOptions(loading.ModelOptions):
    hf_model: str
    data_path: Sequence[str]
    teacher_max_pixels: int | None
    positive_view: str
    negative_view: str
    layers: Sequence[int] | None
    seed: int
    limit: int
    rollouts_per_prompt: int
    bins: int


def diagnose_model(options: DiagnoseOptions) -> tuple[Record, RowSource]:
    """Write diagnosis.json. Returns what it holds, and the rows that its numbers refer to."""
    limits, chat = options.limits_for(options.hf_model), options.chat_for(options.hf_model)
    rows = options.open_rows(options.data_path, TRAINING)
    chosen = sorted(random.Random(options.seed).sample(range(len(rows)), min(options.limit, len(rows))))
    with suppress(RowError):  # a bad row is reported later, when it is drawn
        if not any(rows[index].images for index in chosen):
            rows.refuse_without_images(always=True)
    make_output(options.output)
    from megatron_opdv.evaluation.diagnosis import attention

    with loading.open_model(options.hf_model, options) as model:
        layers = attention.softmax_layers(model.config, options.layers)
        longest = options.longest_prompt(model)
        student = teacher = load_prompt_builder(model.folder, limits, chat)
        if options.teacher_max_pixels is not None:
            try:
                teacher = load_prompt_builder(
                    model.folder, replace(limits, max_pixels=options.teacher_max_pixels), chat
                )
            except UserError as error:
                raise UserError(str(error).replace("--max-pixels", "--teacher-max-pixels")) from None

        def prompts(index: int) -> dict[str, Prompt]:
            return _prompts(rows[index], student, teacher, longest, options)

        # The engine is closed before transformers' model loads, so the weights are never held twice.
        drawn = _draw(model, _requests(chosen, prompts, options), options)
        scorer = attention.load_model(model.folder, *loading.device_and_dtype())
        trajectories, answers = [], []
        for index, responses in tqdm(drawn.items(), "scoring", unit="row", disable=None):
            row, shown, readings, greedy = rows[index], prompts(index), {}, []
            for role, prompt in shown.items():
                prefill = attention.Prefill(scorer, prompt)
                readings[role] = prefill.read(responses, layers)
                if role != "negative":
                    greedy.append(prefill.answer(model, options.max_response_length))
                del prefill  # its cache is large
            for place, ids in enumerate(responses):
                by_role = {role: each[place] for role, each in readings.items()}
                trajectories.append(_trajectory(row, ids, student.decode(ids), by_role))
            answers.append(_answers(row, shown, greedy, student))
    options = replace(options, layers=layers)
    names = (
        "teacher_max_pixels",
        "positive_view",
        "negative_view",
        "layers",
        "seed",
        "max_response_length",
        "box_padding",
    )
    settings = {"hf_model": options.hf_model, "data_path": " ".join(options.data_path)}
    settings |= {name: getattr(options, name) for name in names} | asdict(limits) | asdict(chat)
    found = {"settings": settings, **diagnose(trajectories, answers, options.bins)}
    write_json(options.output / "diagnosis.json", found)
    return found, rows


def _prompts(
    row: Row, student: PromptBuilder, teacher: PromptBuilder, longest: int, options: DiagnoseOptions
) -> dict[str, Prompt]:
    if not row.images:
        raise RowError(f"{row.where}: it has no image, so no attention ratio; pass --on-bad-row skip")
    sample = views.Sample(row)
    positive = views.positive_view(options.positive_view, sample)
    negative = views.negative_view(options.negative_view, sample, positive, options.seed, step=1)
    if positive.drop_fraction or negative.drop_fraction:
        raise UserError(
            "`opdv diagnose` cannot drop visual tokens, as prune does. Pass --negative-view mask."
        )
    return {
        "student": build_prompt(student, views.original_view(sample), row.where, longest),
        "positive": build_prompt(teacher, positive, row.where, longest),
        "negative": build_prompt(teacher, negative, row.where, longest),
    }


def _requests(
    chosen: Sequence[int], prompts: Callable[[int], dict[str, Prompt]], options: DiagnoseOptions
) -> Iterator[Request]:
    """Builds the teachers' prompts too, so that a row with a bad crop is found before it is answered."""
    for index in tqdm(chosen, "drawing", unit="row", disable=None):
        seed = random.Random(f"{options.seed}/{index}").getrandbits(62)
        try:
            yield Request(prompts(index)["student"], seed, index)
        except RowError as error:
            if options.skip is None:
                raise
            options.skip(error)


def _draw(model: HfModel, requests: Iterator[Request], options: DiagnoseOptions) -> Drawn:
    if (first := next(requests, None)) is None:
        raise UserError(f"every row was skipped. Run `opdv data check {' '.join(options.data_path)}`.")
    sampling = Sampling(options.rollouts_per_prompt, options.max_response_length)
    requests = chain([first], requests)
    drawn: Drawn = {}
    with closing(loading.embedded_engine(model)) as engine:
        while batch := list(islice(requests, REQUESTS_A_CALL)):
            for request, responses in zip(batch, engine.generate(batch, sampling), strict=True):
                drawn[request.row] = [response.token_ids for response in responses]
            batch.clear()  # frees its pixels before the next batch is built
    return drawn


def _answers(
    row: Row, prompts: dict[str, Prompt], greedy: Sequence[Response], builder: PromptBuilder
) -> Answers:
    full, crop = (builder.decode(response.token_ids) for response in greedy)
    # In a row with several images, those that the teacher sees unchanged are no crops.
    originals, seen = prompts["student"].view.images, prompts["positive"].view.images
    crops = [image for image in seen if image not in originals] or seen
    return Answers(
        row=row.index,
        where=row.where,
        full=full,
        crop=crop,
        full_correct=solves(full, row),
        crop_correct=solves(crop, row),
        agree=same_answer(full, crop, row.problem),
        blank=all(map(is_blank, crops)),
        truncated=any(response.truncated for response in greedy),
    )


def _trajectory(row: Row, ids: Sequence[int], text: str, readings: Record) -> Trajectory:
    student, positive, negative = (readings[role].logprobs for role in ("student", "positive", "negative"))
    margins = positive - negative
    if not math.isfinite((margins + student).sum().item()):
        raise RunError(f"{row.where}: the model's output is not finite. Use an earlier checkpoint.")
    return Trajectory(
        row=row.index,
        response_ids=ids,
        text=text,
        correct=solves(text, row),
        margin=margins.mean().item(),
        weight=margins.clamp(min=0).mean().item(),
        trust_fraction=(margins > 0).float().mean().item(),
        teacher_gain=(positive - student).sum().item(),
        ratios={role: reading.ratio for role, reading in readings.items()},
    )
