"""The student's greedy accuracy on held-out rows."""

from __future__ import annotations

from typing import Any

from megatron_opdv.data.types import Row
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.errors import RowError
from megatron_opdv.evaluation.scoring import exact_match, is_correct
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.training.loader import Loader
from megatron_opdv.training.plan import Plan
from megatron_opdv.training.progress import with_time_left
from megatron_opdv.training.sampler import Sampler
from megatron_opdv.training.world import World


def validate(plan: Plan, loader: Loader, sampler: Sampler, world: World) -> list[dict[str, Any]]:
    """One record for each row, on every rank."""
    assert plan.held_out
    settings, rows, indices = plan.settings, plan.held_out.rows, sorted(plan.held_out.lengths)
    sampling = Sampling(n=1, max_tokens=settings.max_response_length, temperature=0)
    at_once = (64 if settings.servers else 16) * world.replicas

    def request(row: Row) -> Request | None:
        try:
            return Request(loader.build(plan.prompts, original_view(Sample(row))), settings.seed, row.index)
        except RowError:
            if settings.on_bad_row == "error":
                raise
            return None

    records = []
    for start in with_time_left(range(0, len(indices), at_once), "validating", world.rank):
        own = [rows[index] for index in indices[start : start + at_once][world.replica :: world.replicas]]
        with world.together():
            built = list(loader.pool.map(request, own))
        lost = [row.index for row, each in zip(own, built, strict=True) if each is None]
        lost = [index for each in world.exchange_rare(lost) for index in each]
        requests = [each for each in built if each and each.row not in lost]
        for each, (response,) in zip(requests, sampler.draw(requests, sampling), strict=True):
            row, text = rows[each.row], plan.prompts.decode(response.token_ids)
            answer = row.answer or ""
            marks = {"correct": is_correct(text, answer, row.problem), "exact": exact_match(text, answer)}
            records.append({"row": row.index, "text": text, "answer": answer, **marks})
    gathered = world.exchange(records if world.leads_replica else [])
    return sorted((record for each in gathered for record in each), key=lambda record: record["row"])
