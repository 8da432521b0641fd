"""The work of `opdv diagnose`: samples responses, scores them after each view, and answers on two views.

A view is the text and images that the model is shown. A row has three, by role: the "student" sees the full
image, the "positive" teacher a better view such as a crop, and the "negative" teacher a degraded one. All
three are the same model. A token's margin is its log-probability after the positive view minus that after the
negative one. The attention ratio is a response's attention on image tokens over that on all others. The
"embedded" engine generates in this process.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from megatron_opdv.config.settings import Settings
from megatron_opdv.data import views
from megatron_opdv.data.check import THREADS, Fault, RowCheck, map_rows
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.sharpness import require_sharper_teacher
from megatron_opdv.data.split_names import TRAINING
from megatron_opdv.data.types import Box, Prompt, Row, RowSource
from megatron_opdv.errors import RowError, RunError, UserError
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.answering import EMBEDDED_BATCH_SIZE, build_prompt
from megatron_opdv.evaluation.diagnosis.figures import Trajectory, diagnose
from megatron_opdv.evaluation.diagnosis.verdict import Answers, is_blank
from megatron_opdv.evaluation.options import DiagnoseOptions
from megatron_opdv.evaluation.output import make_output, write_json
from megatron_opdv.models.hub import HfModel, load_prompt_builder
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.scoring.answers import same_answer, solves
from megatron_opdv.storage import Record

if TYPE_CHECKING:
    from megatron_opdv.evaluation.diagnosis.attention import ResponseScore

type TokenIds = tuple[int, ...]


def diagnose_model(options: DiagnoseOptions) -> tuple[Record, RowSource]:
    """Diagnose a model on a random sample of rows, and write diagnosis.json under --output.

    Returns:
        What that file holds, and the rows that its indices refer to.
    """
    rows = options.open_rows(options.data_path, TRAINING)
    sample_size = min(options.limit, len(rows))
    indices = sorted(random.Random(options.seed).sample(range(len(rows)), sample_size))
    with suppress(RowError):  # a bad row is reported later, when its responses are sampled
        if not any(rows[index].images for index in indices):
            # Raises UserError: attention ratios need images.
            rows.refuse_without_images(always=True)
    make_output(options.output)
    from megatron_opdv.evaluation.diagnosis import attention  # loads torch, so only after the quick checks
    from megatron_opdv.rollout import hf_decoding

    with loading.open_model(options.hf_model, options.output, options.weights) as model:
        layers = attention.softmax_layers(model.config, options.layers)
        diagnoser = _Diagnoser(model, rows, layers, options)
        diagnoser.require_sharper_teacher(indices)
        if options.setting("positive_view") == "search":
            rows.found_crops = diagnoser.search_crops(indices)
        # The engine is closed before transformers' model loads, so the weights are never held twice.
        responses_by_row = diagnoser.sample_responses(indices)
        scorer = hf_decoding.load_model(model.folder, *loading.device_and_dtype())
        trajectories = []
        answers = []
        for index, responses in tqdm(responses_by_row.items(), desc="scoring", unit="row", disable=None):
            row_trajectories, row_answers = diagnoser.score_row(scorer, rows[index], responses)
            trajectories += row_trajectories
            answers.append(row_answers)

    diagnosis = {
        "settings": _stored_settings(options, layers),
        **diagnose(trajectories, answers, options.bins),
    }
    write_json(options.output / "diagnosis.json", diagnosis)
    return diagnosis, rows


class _Diagnoser:
    """Builds each row's three prompts, samples the student's responses, and scores them."""

    def __init__(
        self, model: HfModel, rows: RowSource, layers: Sequence[int], options: DiagnoseOptions
    ) -> None:
        """Load the student's and the teachers' prompt builders. Attention is measured in `layers`."""
        self._model = model
        self._rows = rows
        self._layers = layers
        self._options = options
        self._max_prompt_length = loading.max_prompt_length(model, options.max_response_length)
        self._student_builder, self._teacher_builder = _prompt_builders(model, options)
        teacher_max_pixels = options.setting("teacher_max_pixels")
        # The `sharp` view shows the teacher the whole image with more pixels than the student gets. Without
        # --teacher-max-pixels, a limit on the prompt's tokens bounds it.
        sharp_length = None
        if not teacher_max_pixels:
            sharp_length = min(self._max_prompt_length, Settings.max_prompt_length)
        self._teacher_builder.sharpen(self._student_builder, teacher_max_pixels, sharp_length)

    def require_sharper_teacher(self, indices: Sequence[int]) -> None:
        """Raise UserError, as training does, if all these rows take a `sharp` view that adds nothing."""
        check = RowCheck(
            self._options.setting("positive_view"),
            prompts=self._student_builder,
            teacher_prompts=self._teacher_builder,
            max_prompt_length=self._max_prompt_length,
        )
        results = map_rows(check, self._rows, THREADS, only=indices)
        require_sharper_teacher(check, [result for result in results if not isinstance(result, Fault)])

    def search_crops(self, indices: Sequence[int]) -> dict[int, Box]:
        """For --positive-view search, have the model look for a crop that helps on each row at `indices`.

        The search is that of training. Returns the box of each row for which it accepts one, by row index.
        """
        from megatron_opdv.training.search.finder import search_rows

        rows = []
        for index in indices:
            with suppress(RowError):  # a bad row is reported later, when its responses are sampled
                rows.append(self._rows[index])
        crops = search_rows(
            self._model,
            self._student_builder,
            tqdm(rows, desc="searching", unit="row", disable=None),
            crop_prompts=self._teacher_builder,
            max_prompt_length=self._max_prompt_length,
        )
        return {index: crop.box for index, crop in crops.items() if crop}

    def sample_responses(self, indices: Sequence[int]) -> dict[int, list[TokenIds]]:
        """Sample responses to the rows at `indices` with the embedded engine. Skipped rows get no entry."""
        options = self._options
        requests = self._requests(indices)
        first = next(requests, None)  # before the engine loads its weights
        if first is None:
            raise UserError(f"every row was skipped. Run `opdv data check {' '.join(options.data_path)}`.")
        requests = chain([first], requests)

        sampling = Sampling(n=options.rollouts_per_prompt, max_tokens=options.max_response_length)
        responses_by_row = {}
        with closing(loading.embedded_engine(self._model)) as engine:
            while batch := list(islice(requests, EMBEDDED_BATCH_SIZE)):
                for request, responses in zip(batch, engine.generate(batch, sampling), strict=True):
                    responses_by_row[request.row] = [response.token_ids for response in responses]
                batch.clear()  # frees its pixels before the next batch is built
        return responses_by_row

    def score_row(
        self, scorer: Any, row: Row, responses: Sequence[TokenIds]
    ) -> tuple[list[Trajectory], Answers]:
        """Score a row's sampled responses after its three prompts, and answer it greedily on two of them.

        Args:
            scorer: Transformers' own model.
            row: The row.
            responses: The student's sampled responses to it.
        """
        from megatron_opdv.evaluation.diagnosis.attention import Prefill

        prompts = self._prompts(row)
        scores = {}
        greedy = {}
        for role, prompt in prompts.items():
            prefill = Prefill(scorer, prompt)
            scores[role] = prefill.score(responses, self._layers)
            if role != "negative":
                greedy[role] = prefill.answer(self._model, self._options.max_response_length)
            del prefill  # its cache is large

        trajectories = []
        for index, ids in enumerate(responses):
            response_scores = {role: scores[role][index] for role in scores}
            trajectories.append(_trajectory(row, ids, self._student_builder.decode(ids), response_scores))
        return trajectories, self._answers(row, prompts, greedy)

    def _requests(self, indices: Sequence[int]) -> Iterator[Request]:
        """Yield a request for each row that is not skipped.

        The teachers' prompts are built too, so that a row with a bad crop is found before it is answered.
        """
        skip = self._options.skip
        for index in tqdm(indices, desc="drawing", unit="row", disable=None):
            seed = random.Random(f"{self._options.seed}/{index}").getrandbits(62)
            try:
                yield Request(self._prompts(self._rows[index])["student"], seed, index)
            except RowError as error:
                if skip is None:
                    raise
                skip(error)

    def _prompts(self, row: Row) -> dict[str, Prompt]:
        """Return a row's prompts for the "student", the "positive" teacher and the "negative" teacher.

        It raises RowError for a row with no image or a prompt that cannot be built, and UserError for a view
        that drops visual tokens.
        """
        if not row.images:
            raise RowError(f"{row.where}: it has no image, so no attention ratio; pass --on-bad-row skip")
        options = self._options
        sample = views.Sample(row)
        positive = views.positive_view(options.setting("positive_view"), sample)
        negative = views.negative_view(
            options.setting("negative_view"), sample, positive, options.seed, step=1
        )
        if positive.drop_fraction or negative.drop_fraction:
            raise UserError(
                "`opdv diagnose` cannot drop visual tokens, as prune does. Pass --negative-view mask."
            )
        original = views.original_view(sample)
        return {
            "student": build_prompt(self._student_builder, original, row.where, self._max_prompt_length),
            "positive": build_prompt(self._teacher_builder, positive, row.where, self._max_prompt_length),
            "negative": build_prompt(self._teacher_builder, negative, row.where, self._max_prompt_length),
        }

    def _answers(self, row: Row, prompts: Mapping[str, Prompt], greedy: Mapping[str, Response]) -> Answers:
        """Grade a row's greedy responses to the student's and the Positive Teacher's prompt."""
        full = self._student_builder.decode(greedy["student"].token_ids)
        crop = self._student_builder.decode(greedy["positive"].token_ids)
        # In a row with several images, those that the teacher sees unchanged are no crops.
        student_images = prompts["student"].view.images
        teacher_images = prompts["positive"].view.images
        crops = [image for image in teacher_images if image not in student_images]
        return Answers(
            row=row.index,
            where=row.where,
            full=full,
            crop=crop,
            full_correct=solves(full, row),
            crop_correct=solves(crop, row),
            agree=same_answer(full, crop, row.problem),
            blank=all(is_blank(image) for image in crops or teacher_images),
            truncated=any(response.truncated for response in greedy.values()),
        )


def _prompt_builders(model: HfModel, options: DiagnoseOptions) -> tuple[PromptBuilder, PromptBuilder]:
    """Return the student's prompt builder and the teachers'. They differ only with --teacher-max-pixels."""
    limits, chat = options.prompt_options(options.hf_model)
    student = load_prompt_builder(model.folder, limits, chat)
    teacher_max_pixels = options.setting("teacher_max_pixels")
    if teacher_max_pixels is None:
        return student, student
    try:
        teacher = load_prompt_builder(model.folder, replace(limits, max_pixels=teacher_max_pixels), chat)
    except UserError as error:
        raise UserError(str(error).replace("--max-pixels", "--teacher-max-pixels")) from None
    return student, teacher


def _trajectory(row: Row, ids: Sequence[int], text: str, scores: Mapping[str, "ResponseScore"]) -> Trajectory:
    """Reduce one response's scores after the three prompts, by role, to its figures."""
    student = scores["student"].logprobs
    positive = scores["positive"].logprobs
    margins = positive - scores["negative"].logprobs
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
        ratios={role: score.ratio for role, score in scores.items()},
    )


def _stored_settings(options: DiagnoseOptions, layers: Sequence[int]) -> Record:
    """Return the `settings` of diagnosis.json, with the defaults that were used filled in."""
    limits, chat = options.prompt_options(options.hf_model)
    return {
        "hf_model": options.hf_model,
        "data_path": " ".join(options.data_path),
        "teacher_max_pixels": options.setting("teacher_max_pixels"),
        "positive_view": options.setting("positive_view"),
        "negative_view": options.setting("negative_view"),
        "layers": layers,
        "seed": options.seed,
        "max_response_length": options.max_response_length,
        "box_padding": options.setting("box_padding"),
        **asdict(limits),
        **asdict(chat),
    }
