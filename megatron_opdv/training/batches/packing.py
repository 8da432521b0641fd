"""Shares groups among replicas by cost, and packs them into rows that hold each prompt once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import Prompt, View
from megatron_opdv.distributed.context import NO_CONTEXT_PARALLEL, ContextParallel
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.kernels.segments import Segments
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.protocol import Response
from megatron_opdv.training.batches.batch import Group


@dataclass(frozen=True, eq=False)
class Job:
    """A group's responses after one of its prompts."""

    group: Group
    prompt: Prompt

    @property
    def inputs(self) -> list[tuple[int, ...]]:
        """The distinct sequences to feed after the prompt."""
        return list(dict.fromkeys(_fed(response) for response in self.group.responses))

    @property
    def size(self) -> int:
        return len(self.prompt.token_ids) + sum(map(len, self.inputs))


@dataclass(frozen=True)
class Pack:
    """Tokens and rows are those of this rank's stretch of the context."""

    jobs: list[Job]  # empty in a replica that has no work, but must take part in the collectives
    token_ids: Tensor
    positions: Tensor  # [3, tokens]
    segments: Segments
    visual_rows: Tensor  # where the images' features go
    visual_kept: Tensor | None  # which of the features, unless all
    labels: Tensor  # the response tokens, job by job
    rows: Tensor  # those that predict one
    places: Tensor | None  # of those rows among the labels, unless this rank has them all
    real_tokens: int  # of the whole row, less padding

    @property
    def prompts(self) -> list[Prompt]:
        return [job.prompt for job in self.jobs]

    def predicting(self, hidden: Tensor) -> Tensor:
        """The state that predicts each label, on every rank of the context."""
        own = hidden.index_select(0, self.rows)
        if self.places is None:
            return own
        spread = own.new_zeros(len(self.labels), own.shape[1]).index_copy(0, self.places, own)
        return self.segments.context.all_reduce(spread)


def balance(costs: Sequence[float], replicas: int) -> list[list[int]]:
    """Give each item, dearest first, to the replica that has least so far."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0.0] * replicas
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        lightest = loads.index(min(loads))
        shares[lightest].append(item)
        loads[lightest] += costs[item]
    return [sorted(share) for share in shares]


def make_packs(jobs: list[Job], model: VisionLanguageModel, settings: Settings) -> list[Pack]:
    """There is always one pack; and replicas in lockstep get as many, with empty ones first."""
    bins = fill_bins(jobs, settings)
    (count,) = model.all_reduce_max(max(1, len(bins)))
    multiple = model.dims.tensor.size() if model.config.sequence_parallel else 1
    return [
        make_pack(each, model.family, multiple, model.device, model.dims.context)
        for each in [*([] for _ in range(count - len(bins))), *bins]
    ]


def fill_bins(jobs: list[Job], settings: Settings) -> list[list[Job]]:
    """First fit, longest job first."""
    bins: list[list[Job]] = []
    room: list[int] = []
    for size, job in sorted(((job.size, job) for job in jobs), key=lambda sized: -sized[0]):
        fits = (
            i for i, left in enumerate(room) if size <= left and len(bins[i]) != settings.micro_batch_size
        )
        index = next(fits, len(bins))
        if index == len(bins):
            bins.append([])
            room.append(settings.max_tokens_per_pack)
        bins[index].append(job)
        room[index] -= size
    return bins


def _fed(response: Response) -> tuple[int, ...]:
    """A last token predicts nothing; but the kernels want no empty segment."""
    return response.token_ids[:-1] or (0,)


def _kept(view: View, visual: Tensor) -> Tensor:
    """Which of a prompt's tokens stay, given which are visual."""
    if not view.drop_fraction:
        return torch.ones_like(visual)
    places = visual.nonzero()[:, 0]
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(view.drop_seed))
    return torch.ones_like(visual).index_fill_(
        0, places[order[: int(len(places) * view.drop_fraction)]], False
    )


def make_pack(
    jobs: list[Job],
    family: Family,
    multiple: int,
    device: torch.device,
    context: ContextParallel = NO_CONTEXT_PARALLEL,
) -> Pack:
    """Each rank's stretch is a `multiple` of tokens long."""
    prompts = [job.prompt for job in jobs] or [Prompt(View(""), torch.zeros(1, dtype=torch.long), {})]
    inputs = [job.inputs for job in jobs] or [[(0,)]]
    ids, positions, visual, features_kept, next_positions = [], [], [], [], []
    for prompt in prompts:
        is_visual = prompt.token_ids == family.config.image_token_id
        kept, places = _kept(prompt.view, is_visual), family.positions(prompt)
        ids.append(prompt.token_ids[kept])
        positions.append(places[:, kept])
        visual.append(is_visual[kept])
        features_kept.append(kept[is_visual])
        next_positions.append(int(places.max()) + 1)

    prompt_lengths = [len(each) for each in ids]
    lengths = [[len(sequence) for sequence in each] for each in inputs]
    cursor = sum(prompt_lengths)
    rows: list[int] = []
    for index, sequences in enumerate(inputs):
        starts = {}
        for sequence in sequences:
            ids.append(torch.tensor(sequence))
            positions.append(next_positions[index] + torch.arange(len(sequence)).expand(3, -1))
            starts[sequence], cursor = cursor, cursor + len(sequence)
        for response in jobs[index].group.responses if jobs else []:
            start = starts[_fed(response)]
            rows += [sum(prompt_lengths[: index + 1]) - 1, *range(start, start + len(response.token_ids) - 1)]

    # Padding continues the last response, where no other token can see it.
    padding = torch.zeros(-cursor % (multiple * context.size), dtype=torch.long)
    lengths[-1][-1] += len(padding)
    labels = [token for job in jobs for response in job.group.responses for token in response.token_ids]
    segments, kept = Segments(prompt_lengths, lengths, device, context), torch.cat(features_kept)
    predicting = torch.tensor(rows, dtype=torch.long)
    real = (torch.arange(segments.all.total) < segments.prompts.total * bool(jobs)).index_fill_(
        0, predicting, True
    )

    def upload(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    if family.experts:
        segments.real = upload(context.shard(real))
    own_rows, places = _own(predicting, segments)
    visual_rows, features = _own(torch.cat(visual).nonzero()[:, 0], segments)
    return Pack(
        jobs,
        upload(context.shard(torch.cat([*ids, padding]))),
        upload(context.shard(torch.cat([*positions, padding.expand(3, -1)], dim=1).T).T),
        segments,
        upload(visual_rows),
        None if kept.all() and context.size == 1 else upload(kept.nonzero()[features, 0]),
        upload(torch.tensor(labels, dtype=torch.long)),
        upload(own_rows),
        upload(places) if context.size > 1 else None,
        int(real.sum()),
    )


def _own(rows: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """Those in this rank's stretch, counted from its start; and their places among `rows`."""
    length = segments.context.shard_length(segments.all.total)
    places = (rows // length == segments.context.rank).nonzero()[:, 0]
    return rows[places] % length, places
