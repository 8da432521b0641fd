"""Packs hold each prompt once, and every response token is predicted from its own past."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.data.types import Prompt, View
from megatron_opdv.rollout.protocol import Response
from megatron_opdv.training.batches.batch import Group
from megatron_opdv.training.batches.packing import Job, balance, fill_bins, make_pack

pytestmark = pytest.mark.fast

IMAGE = 9
FAMILY = SimpleNamespace(
    config=SimpleNamespace(image_token_id=IMAGE),
    experts=True,
    positions=lambda prompt: torch.arange(len(prompt.token_ids)).expand(3, -1),
)
RESPONSES = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=5), min_size=1, max_size=4)
GROUPS = st.lists(st.tuples(st.lists(st.sampled_from([3, 4, IMAGE]), min_size=1, max_size=9), RESPONSES))


def packs_of(groups, tokens=99, prompts=None, ranks=1, view=View("")):  # noqa: B008
    """Pack groups that are given as (prompt ids, each response's ids).

    A pack holds at most `tokens` tokens and `prompts` prompts, and is padded to a multiple of `ranks`.
    """
    jobs = []
    for slot, (prompt_ids, response_ids) in enumerate(groups):
        prompt = Prompt(view, torch.tensor(prompt_ids), {})
        responses = [Response(tuple(token_ids)) for token_ids in response_ids]
        group = Group(slot, row=None, prompt=prompt, views=[], responses=responses)
        jobs.append(Job(group, prompt))
    limits = SimpleNamespace(max_tokens_per_pack=tokens, micro_batch_size=prompts)
    bins = fill_bins(jobs, limits) or [[]]
    return [make_pack(bin_jobs, FAMILY, ranks, torch.device("cpu")) for bin_jobs in bins]


def visible(pack, row):
    """Return the rows that `row` may attend to, by the rule of `Segments`."""
    segments = torch.arange(len(pack.token_ids)).split(pack.segments.all.lengths)
    index = next(index for index, segment in enumerate(segments) if row in segment)
    rows = [other for other in segments[index].tolist() if other <= row]
    prompt_count = len(pack.jobs)
    if index < prompt_count:
        return rows
    prompt_index = pack.segments.parents[index - prompt_count]
    return segments[prompt_index].tolist() + rows


@settings(derandomize=True, max_examples=60, deadline=None)
@given(GROUPS, st.integers(1, 40), st.none() | st.integers(1, 3), st.integers(1, 4))
def test_each_token_sees_its_own_past_and_the_limits_hold(groups, tokens, prompts, ranks):
    packs = packs_of(groups, tokens, prompts, ranks)
    assert packs and sorted(job.group.slot for pack in packs for job in pack.jobs) == [*range(len(groups))]
    for pack in packs:
        assert len(pack.token_ids) % ranks == 0 and len(pack.jobs) <= (prompts or len(groups))
        assert len(pack.jobs) <= 1 or len(pack.token_ids) < tokens + ranks
        own = [groups[job.group.slot] for job in pack.jobs]
        wanted = [(ids + each[:i], each[i]) for ids, group in own for each in group for i in range(len(each))]
        pasts = [visible(pack, row) for row in pack.rows.tolist()]
        got = zip((pack.token_ids[past].tolist() for past in pasts), pack.labels.tolist(), strict=True)
        assert list(got) == wanted
        assert all(pack.positions[0, past].tolist() == [*range(len(past))] for past in pasts)
        assert pack.visual_rows.tolist() == (pack.token_ids == IMAGE).nonzero()[:, 0].tolist()


def test_equal_responses_are_fed_once_and_a_pruned_view_keeps_its_positions():
    (pack,) = packs_of([([3, 4], [[1, 2, 1], [1, 2, 2], [1, 2, 1]])])
    assert pack.token_ids.tolist() == [3, 4, 1, 2]
    (pack,) = packs_of([([3, *[IMAGE] * 10, 4], [[1, 2]])], view=View("", drop_fraction=0.3))
    assert len(pack.visual_kept) == 7
    assert pack.positions[0].tolist() == [0, *(pack.visual_kept + 1).tolist(), 11, 12]


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.integers(1, 100)), st.integers(1, 5))
def test_replicas_get_every_item_once_and_differ_by_at_most_one_item(costs, replicas):
    shares = balance(costs, replicas)
    assert sorted(item for share in shares for item in share) == [*range(len(costs))]
    loads = [sum(costs[item] for item in share) for share in shares]
    assert len(loads) == replicas and max(loads) - min(loads) <= max(costs, default=0)
