"""The student's greedy answers: to the held-out rows, and to any others.

A view is the text and images that a model is shown. A held-out row with no answer is scored by agreement with
a reference: the starting model's response to the row's sharpest view, which is its crop, or else its whole
images at a higher resolution. `row.problem` is a row's question.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import Row, RowSource, View
from megatron_opdv.data.views import CROP_VIEWS, Sample, original_view, positive_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError
from megatron_opdv.rollout.protocol import Engine, Request, Response, Sampling
from megatron_opdv.run.progress import with_time_left
from megatron_opdv.scoring.answers import exact_match, same_answer, verdicts_of
from megatron_opdv.storage import Record
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.planning.data import TrainingData

log = logging.getLogger(__name__)

# Chooses what the student is shown of a row. None leaves the row out.
type ViewOf = Callable[[Sample], View | None]

# The rows that each replica answers in one call of its engine.
_BATCH_SIZE_EMBEDDED = 16
_BATCH_SIZE_SERVERS = 64


class Answers(NamedTuple):
    """The result of answering some rows.

    Attributes:
        responses: The greedy response by row index, ascending.
        faults: Why each row that could not be read is bad, by row index.
    """

    responses: dict[int, Response]
    faults: dict[int, str]


class Answerer:
    """Answers rows greedily, divided among replicas. Every rank makes every call, with the same result.

    Args:
        engine: Draws the student's responses.
        reference_engine: Draws the references, with the same weights. It differs under --json-template.
    """

    def __init__(
        self,
        settings: Settings,
        data: TrainingData,
        loader: Loader,
        engine: Engine,
        reference_engine: Engine,
        world: World,
    ) -> None:
        self._settings = settings
        self._data = data
        self._loader = loader
        self._engine = engine
        self._reference_engine = reference_engine
        self._world = world

    def held_out_references(self) -> dict[int, str]:
        """Return the response to the sharpest view of each held-out row that has no answer, by row index.

        It answers with the engine's present weights, so the caller asks at the run's first validation.

        Raises:
            RowError: A row cannot be read, under --on-bad-row error.
        """
        held_out = self._data.held_out
        assert held_out
        unanswered = [index for index in sorted(held_out.lengths) if not held_out.rows[index].answers]
        if not unanswered:
            return {}
        ignored = held_out.rows.ignored_fields()
        log.info(
            "%d of %d held-out rows have no answer, and are scored by agreement with the starting model's "
            "sharpest view.%s",
            len(unanswered),
            len(held_out.lengths),
            f" If one of the ignored fields {ignored} holds answers, name it with --column."
            if ignored
            else "",
        )
        answers = self._answer(
            self._reference_engine,
            held_out.rows,
            unanswered,
            partial(_sharpest_view, self._settings.positive_view),
            activity="answering the sharpest views",
            stops_at_bad_row=self._settings.on_bad_row == "error",
        )
        decode = self._data.prompts.decode
        return {index: decode(response.token_ids) for index, response in answers.responses.items()}

    def held_out_rows(self, references: Mapping[int, str]) -> tuple[list[Record], dict[int, str]]:
        """Answer and score the held-out rows.

        Args:
            references: What `held_out_references` returned for the starting model.

        Returns:
            A record for each row that could be read, and the faults of the others by row index.

        Raises:
            RowError: A row cannot be read, under --on-bad-row error.
        """
        held_out = self._data.held_out
        assert held_out
        answers = self._answer(
            self._engine,
            held_out.rows,
            sorted(held_out.lengths),
            original_view,
            activity="validating",
            stops_at_bad_row=self._settings.on_bad_row == "error",
        )
        records = []
        faults = held_out.faults | answers.faults
        for index, response in answers.responses.items():
            row = held_out.rows[index]
            text = self._data.prompts.decode(response.token_ids)
            if row.answers:
                records.append(_scored_by_answer(row, text))
            elif index in references:
                records.append(_scored_by_agreement(row, text, references[index]))
            else:
                faults[index] = f"{row.where}: it has no answer, and its sharpest view could not be read"
        return records, faults

    def training_rows(self, indices: Sequence[int], view_of: ViewOf) -> dict[int, Response]:
        """Return the greedy response to `view_of` each of these training rows, by row index.

        A bad row is left out. The step that trains on it will report it.
        """
        return self._probe(self._engine, indices, view_of)

    def training_references(self, indices: Sequence[int], view_of: ViewOf) -> dict[int, Response]:
        """Like `training_rows`, for the references that later responses are compared with."""
        return self._probe(self._reference_engine, indices, view_of)

    def _probe(self, engine: Engine, indices: Sequence[int], view_of: ViewOf) -> dict[int, Response]:
        """Return `engine`'s greedy response to `view_of` each of these training rows that is not bad."""
        rows = self._data.schedule.checked.rows
        answers = self._answer(engine, rows, indices, view_of, activity="probing", stops_at_bad_row=False)
        return answers.responses

    def _answer(
        self,
        engine: Engine,
        rows: RowSource,
        indices: Sequence[int],
        view_of: ViewOf,
        *,
        activity: str,
        stops_at_bad_row: bool,
    ) -> Answers:
        """Return the greedy responses to the rows at `indices`, and the errors of the rows that are bad.

        The replicas share each batch, and all ranks get the whole result.

        Args:
            view_of: Chooses the text and images that the student is shown of a row.
            activity: Names the work in progress lines.
            stops_at_bad_row: Whether a bad row raises RowError.
        """
        world = self._world
        replicas = world.dims.data
        greedy = Sampling(n=1, max_tokens=self._settings.max_response_length, temperature=0)
        local_batch_size = _BATCH_SIZE_SERVERS if self._settings.servers else _BATCH_SIZE_EMBEDDED
        batch_size = local_batch_size * replicas.size()
        load_row = partial(self._request_or_fault, rows, view_of, stops_at_bad_row)

        responses = {}
        faults: dict[int, str] = {}
        for start in with_time_left(range(0, len(indices), batch_size), activity, world.rank):
            batch = indices[start : start + batch_size]
            local_indices = batch[replicas.rank() :: replicas.size()]
            requests = self._load_requests(load_row, local_indices, faults)
            rollouts = engine.generate(requests, greedy)
            for request, (response,) in zip(requests, rollouts, strict=True):
                responses[request.row] = response

        all_responses: dict[int, Response] = {}
        for replica_responses in world.all_gather(responses if world.dims.is_replica_leader else {}):
            all_responses.update(replica_responses)
        return Answers(dict(sorted(all_responses.items())), faults)

    def _load_requests(
        self, load_row: Callable[[int], Request | str | None], indices: Sequence[int], faults: dict[int, str]
    ) -> list[Request]:
        """Load rows in the loader's threads, and return the requests of those that no rank found bad.

        The faults that any rank found are added to `faults`.
        """
        with self._world.failing_together():
            results = list(self._loader.pool.map(load_row, indices))
        requests = []
        local_faults = {}
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, Request):
                requests.append(result)
            elif result is not None:
                local_faults[index] = result
        for rank_faults in self._world.all_gather_nonempty(local_faults):
            faults.update(rank_faults)
        return [request for request in requests if request.row not in faults]

    def _request_or_fault(
        self, rows: RowSource, view_of: ViewOf, stops_at_bad_row: bool, index: int
    ) -> Request | str | None:
        """Return the request for a row; or its error message if it is bad; or None if `view_of` skips it."""
        try:
            view = view_of(Sample(rows[index]))
            if view is None:
                return None
            prompt = self._loader.build(self._data.prompts, view)
        except RowError as error:
            if stops_at_bad_row:
                raise RowError(f"{error}\nFix it, or pass --on-bad-row skip, and run again.") from None
            return str(error)
        return Request(prompt, self._settings.seed, index)


def _sharpest_view(teachers_view: str, sample: Sample) -> View:
    """Return the view of a row that shows the most detail.

    With a crop, that is `teachers_view` (the run's --positive-view) if it shows crops, and else `zoom`. With
    none, it is `sharp`: the whole images at a higher resolution than the student's.
    """
    if not sample.row.has_crop:
        return positive_view("sharp", sample)
    return positive_view(teachers_view if teachers_view in CROP_VIEWS else "zoom", sample)


def _scored_by_answer(row: Row, text: str) -> Record:
    """Return the record of the response `text` to a row that has an answer.

    `verdicts_of` adds `correct` and, for a JSON answer, `fields`. `exact` is the stricter match of the text.
    """
    return {
        "row": row.index,
        "text": text,
        "answer": row.answer,
        **verdicts_of(text, row),
        "exact": any(exact_match(text, answer) for answer in row.answers),
    }


def _scored_by_agreement(row: Row, text: str, reference: str) -> Record:
    """Return the record of a response to a row with no answer: whether it says what `reference` says."""
    return {
        "row": row.index,
        "text": text,
        "reference": reference,
        "agrees": same_answer(text, reference, row.problem),
    }
