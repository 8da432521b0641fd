"""The student's greedy answers: to the held-out rows, and to any others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatron_opdv.data.types import RowSource, View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.run.progress import with_time_left
from megatron_opdv.scoring.answers import exact_match, solves
from megatron_opdv.storage import Record
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.batches.sampler import Sampler
from megatron_opdv.training.planning.plan import Plan


class Answers(NamedTuple):
    """By row, ascending."""

    responses: dict[int, Response]
    faults: dict[int, str]


class Answerer:
    """Every rank makes every call, and gets the same result."""

    def __init__(self, plan: Plan, loader: Loader, sampler: Sampler, world: World) -> None:
        self._plan = plan
        self._loader = loader
        self._sampler = sampler
        self._world = world

    def held_out_rows(self) -> tuple[list[Record], dict[int, str]]:
        """One record for each held-out row that could be read, and the faults of the others."""
        held_out = self._plan.data.held_out
        assert held_out
        stops = self._plan.settings.on_bad_row == "error"
        answers = self._answer(held_out.rows, sorted(held_out.lengths), original_view, "validating", stops)
        records = []
        for index, response in answers.responses.items():
            row = held_out.rows[index]
            text = self._plan.data.prompts.decode(response.token_ids)
            records.append(
                {
                    "row": row.index,
                    "text": text,
                    "answer": row.answer,
                    "correct": solves(text, row),
                    "exact": any(exact_match(text, answer) for answer in row.answers),
                }
            )
        return records, held_out.faults | answers.faults

    def training_rows(
        self, indices: Sequence[int], view_of: Callable[[Sample], View | None]
    ) -> dict[int, Response]:
        """A bad row is left out. The step that trains on it will report it."""
        return self._answer(
            self._plan.data.schedule.checked.rows, indices, view_of, "probing", False
        ).responses

    def _answer(
        self,
        rows: RowSource,
        indices: Sequence[int],
        view_of: Callable[[Sample], View | None],
        activity: str,
        stops_at_bad_row: bool,
    ) -> Answers:
        settings = self._plan.settings
        world = self._world
        replicas = world.dims.data.size()
        sampling = Sampling(n=1, max_tokens=settings.max_response_length, temperature=0)
        at_once = (64 if settings.servers else 16) * replicas

        def request_or_fault(index: int) -> Request | str | None:
            try:
                view = view_of(Sample(rows[index]))
                if view is None:
                    return None
                return Request(self._loader.build(self._plan.data.prompts, view), settings.seed, index)
            except RowError as error:
                if stops_at_bad_row:
                    raise RowError(f"{error}\nMend it, or pass --on-bad-row skip, and run again.") from None
                return str(error)

        responses = {}
        faults: dict[int, str] = {}
        for start in with_time_left(range(0, len(indices), at_once), activity, world.rank):
            own = indices[start : start + at_once][world.dims.data.rank() :: replicas]
            with world.failing_together():
                built = dict(zip(own, self._loader.pool.map(request_or_fault, own), strict=True))
            own_faults = {index: fault for index, fault in built.items() if isinstance(fault, str)}
            for rank_faults in world.all_gather_nonempty(own_faults):
                faults.update(rank_faults)
            requests = [
                item for item in built.values() if isinstance(item, Request) and item.row not in faults
            ]
            for request, (response,) in zip(requests, self._sampler.draw(requests, sampling), strict=True):
                responses[request.row] = response
        by_rank = world.all_gather(responses if world.dims.is_replica_leader else {})
        return Answers(dict(sorted(item for share in by_rank for item in share.items())), faults)
