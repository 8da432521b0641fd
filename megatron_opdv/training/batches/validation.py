"""The student's greedy accuracy on held-out rows."""

from typing import Any

from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.run.progress import with_time_left
from megatron_opdv.scoring.answers import exact_match, solves
from megatron_opdv.training.batches.loader import Loader
from megatron_opdv.training.batches.sampler import Sampler
from megatron_opdv.training.planning.plan import Plan


def validate(
    plan: Plan, loader: Loader, sampler: Sampler, world: World
) -> tuple[list[dict[str, Any]], dict[int, str]]:
    """One record for each row that could be read, and the others' faults, on every rank."""
    assert plan.data.held_out
    settings, rows, indices = plan.settings, plan.data.held_out.rows, sorted(plan.data.held_out.lengths)
    sampling = Sampling(n=1, max_tokens=settings.max_response_length, temperature=0)
    at_once = (64 if settings.servers else 16) * world.dims.data.size()

    def request(index: int) -> Request | str:
        try:
            return Request(
                loader.build(plan.data.prompts, original_view(Sample(rows[index]))), settings.seed, index
            )
        except RowError as error:
            if settings.on_bad_row == "error":
                raise RowError(f"{error}\nMend it, or pass --on-bad-row skip, and run again.") from None
            return str(error)

    records, faults = [], dict(plan.data.held_out.faults)
    for start in with_time_left(range(0, len(indices), at_once), "validating", world.rank):
        own = indices[start : start + at_once][world.dims.data.rank() :: world.dims.data.size()]
        with world.failing_together():
            built = list(loader.pool.map(request, own))
        lost = {index: each for index, each in zip(own, built, strict=True) if isinstance(each, str)}
        faults |= {index: fault for each in world.all_gather_nonempty(lost) for index, fault in each.items()}
        requests = [each for each in built if isinstance(each, Request) and each.row not in faults]
        for each, (response,) in zip(requests, sampler.draw(requests, sampling), strict=True):
            row, text = rows[each.row], plan.data.prompts.decode(response.token_ids)
            marks = {
                "correct": solves(text, row),
                "exact": any(exact_match(text, each) for each in row.answers),
            }
            records.append({"row": row.index, "text": text, "answer": row.answer, **marks})
    gathered = world.all_gather(records if world.dims.leads_replica else [])
    return sorted((record for each in gathered for record in each), key=lambda record: record["row"]), faults
