"""Divides groups among replicas by cost, and packs them into sequences that hold each prompt once.

A pack is one long sequence: all its prompts, then the distinct responses of each prompt, then padding. A
"row" here is one token's index in that sequence.

A group is one data row's prompt, teacher views and responses. A view is the text and images of a prompt. It
may ask for a share of its visual tokens to be dropped (`drop_fraction`), to hide the image from the teacher.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

type TokenIds = tuple[int, ...]

_DUMMY_INPUT: TokenIds = (0,)  # stands in for an empty segment, which the kernels do not take


@dataclass(frozen=True, eq=False)
class Job:
    """A group's responses after one prompt, which is the student's or one of the teacher's views."""

    group: Group
    prompt: Prompt

    @property
    def inputs(self) -> list[TokenIds]:
        """The distinct sequences to feed after the prompt.

        Each is a response without its last token. Equal responses are fed once.
        """
        return list(dict.fromkeys(_input_ids(response) for response in self.group.responses))

    @property
    def size(self) -> int:
        """The number of tokens that it adds to a pack."""
        return len(self.prompt.token_ids) + sum(map(len, self.inputs))


@dataclass(frozen=True)
class Pack:
    """One micro-batch. Under context parallelism, its tokens and rows are those of this rank's shard.

    Attributes:
        jobs: Empty in a replica that has no work, but must take part in the collectives.
        token_ids: [tokens].
        positions: The rotary positions, [3, tokens].
        segments: Where each prompt and response lies in the whole sequence.
        visual_rows: The rows that take the images' features, [visual tokens].
        visual_kept: Which of the features go there, [visual tokens]. None if all do.
        labels: The response tokens of the whole pack, job by job, [labels].
        rows: The rows whose hidden states predict a label, in the labels' order.
        label_indices: The label that each of `rows` predicts. None if this rank has every label's row.
        real_tokens: The length of the whole sequence, less its padding and dummy tokens.
    """

    jobs: list[Job]
    token_ids: Tensor
    positions: Tensor
    segments: Segments
    visual_rows: Tensor
    visual_kept: Tensor | None
    labels: Tensor
    rows: Tensor
    label_indices: Tensor | None
    real_tokens: int

    @property
    def prompts_to_encode(self) -> list[Prompt]:
        """The jobs' prompts whose images are to be encoded: not those that drop every visual token."""
        return [job.prompt for job in self.jobs if job.prompt.view.drop_fraction < 1]

    def predicting(self, hidden: Tensor) -> Tensor:
        """Pick the hidden state that predicts each label.

        Args:
            hidden: This rank's final hidden states, [tokens, hidden].

        Returns:
            [labels, hidden], the same on every context rank.
        """
        local = hidden.index_select(0, self.rows)
        if self.label_indices is None:
            return local
        zeros = local.new_zeros(len(self.labels), local.shape[1])
        scattered = zeros.index_copy(0, self.label_indices, local)
        return self.segments.context.all_reduce(scattered)


def balance(costs: Sequence[float], replicas: int) -> list[list[int]]:
    """Give each item, the costliest first, to the replica that has the least load so far.

    Returns:
        For each replica, the indices of its items in `costs`, ascending.
    """
    items_by_replica: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0.0] * replicas
    costliest_first = sorted(range(len(costs)), key=lambda item: -costs[item])
    for item in costliest_first:
        lightest = loads.index(min(loads))
        items_by_replica[lightest].append(item)
        loads[lightest] += costs[item]
    return [sorted(items) for items in items_by_replica]


def make_packs(jobs: list[Job], model: VisionLanguageModel, settings: Settings) -> list[Pack]:
    """Pack the jobs into micro-batches for `model`. There is always at least one.

    Replicas that share experts must run the same number of passes, so those with less work begin with empty
    packs.
    """
    bins = fill_bins(jobs, settings)
    (pack_count,) = model.all_reduce_max(max(1, len(bins)))
    empty_bins: list[list[Job]] = [[] for _ in range(pack_count - len(bins))]
    # Sequence parallelism splits a pack's tokens evenly over the tensor ranks.
    multiple = model.dims.tensor.size() if model.config.sequence_parallel else 1
    return [
        make_pack(bin_jobs, model.family, multiple, model.device, model.dims.context)
        for bin_jobs in empty_bins + bins
    ]


def fill_bins(jobs: list[Job], settings: Settings) -> list[list[Job]]:
    """Divide the jobs into micro-batches (bins) by first fit, the longest first.

    A bin keeps to --max-tokens-per-pack and --micro-batch-size. A longer job gets a bin of its own.
    """
    sizes = {job: job.size for job in jobs}
    bins: list[list[Job]] = []
    free_tokens: list[int] = []  # of each bin
    for job in sorted(jobs, key=lambda job: -sizes[job]):
        for index, bin_jobs in enumerate(bins):
            has_most_prompts = len(bin_jobs) == settings.micro_batch_size  # never, if that is None
            if sizes[job] <= free_tokens[index] and not has_most_prompts:
                bin_jobs.append(job)
                free_tokens[index] -= sizes[job]
                break
        else:
            bins.append([job])
            free_tokens.append(settings.max_tokens_per_pack - sizes[job])
    return bins


def make_pack(
    jobs: list[Job],
    family: Family,
    multiple: int,
    device: torch.device,
    context: ContextParallel = NO_CONTEXT_PARALLEL,
) -> Pack:
    """Lay the jobs out as one packed sequence (a micro-batch), and upload this rank's shard of it.

    The sequence has all prompts, then each prompt's distinct responses, then padding. A "row" is one
    token's index in it.

    Args:
        jobs: With none, the pack holds a dummy prompt and response, and no labels.
        multiple: The sequence is padded so that each context rank's shard is a multiple of this long.
    """
    prompts = [_prompt_tokens(job.prompt, family) for job in jobs]
    inputs = [job.inputs for job in jobs]
    if not jobs:
        dummy_prompt = Prompt(View(""), torch.zeros(1, dtype=torch.long), {})
        prompts = [_prompt_tokens(dummy_prompt, family)]
        inputs = [[_DUMMY_INPUT]]
    token_ids, positions, padding = _concatenate(prompts, inputs, multiple * context.size)

    prompt_lengths = [len(prompt.token_ids) for prompt in prompts]
    input_lengths = [list(map(len, sequences)) for sequences in inputs]
    input_lengths[-1][-1] += padding  # it continues the last response, where no other token can see it
    is_visual = torch.cat([prompt.is_visual for prompt in prompts])
    segments = Segments(prompt_lengths, input_lengths, device, context, is_visual)

    def upload(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    predicting_rows, labels = _predictions(jobs, prompt_lengths, inputs)
    rows, label_indices = _in_shard(predicting_rows, segments)

    # Real tokens are those of prompts and responses, and not padding or dummies. Routers count only them.
    is_real = torch.zeros(len(token_ids), dtype=torch.bool)
    if jobs:
        is_real[: sum(prompt_lengths)] = True
        is_real.index_fill_(0, predicting_rows, True)
    if family.experts:
        segments.real = upload(context.shard(is_real))

    visual_rows, visual_indices = _in_shard(is_visual.nonzero()[:, 0], segments)
    # A rank takes only some of the images' features if it has a shard, or if a view drops visual tokens.
    feature_is_kept = torch.cat([prompt.feature_is_kept for prompt in prompts])
    visual_kept = None
    if context.size > 1 or not feature_is_kept.all():
        visual_kept = upload(feature_is_kept.nonzero()[visual_indices, 0])

    return Pack(
        jobs=jobs,
        token_ids=upload(context.shard(token_ids)),
        positions=upload(context.shard(positions.T).T),
        segments=segments,
        visual_rows=upload(visual_rows),
        visual_kept=visual_kept,
        labels=upload(labels),
        rows=upload(rows),
        label_indices=upload(label_indices) if context.size > 1 else None,
        real_tokens=int(is_real.sum()),
    )


class _PromptTokens(NamedTuple):
    """A prompt without the visual tokens that its view drops."""

    token_ids: Tensor  # [kept tokens]
    positions: Tensor  # [3, kept tokens], as they were before the drop
    is_visual: Tensor  # [kept tokens]
    feature_is_kept: Tensor  # [visual tokens before the drop]; empty if all are dropped, as none is encoded
    next_position: int  # of a response's first token


def _prompt_tokens(prompt: Prompt, family: Family) -> _PromptTokens:
    """Give a prompt's tokens their positions, then drop the visual ones that its view leaves out."""
    is_visual = prompt.token_ids == family.config.image_token_id
    is_kept = _keep_mask(prompt.view, is_visual)
    positions = family.positions(prompt)
    feature_is_kept = is_kept[is_visual]
    if prompt.view.drop_fraction == 1:
        feature_is_kept = feature_is_kept[:0]
    return _PromptTokens(
        token_ids=prompt.token_ids[is_kept],
        positions=positions[:, is_kept],
        is_visual=is_visual[is_kept],
        feature_is_kept=feature_is_kept,
        next_position=int(positions.max()) + 1,
    )


def _keep_mask(view: View, is_visual: Tensor) -> Tensor:
    """Return which of a prompt's tokens stay, [tokens]: all but a random `drop_fraction` of visual ones."""
    is_kept = torch.ones_like(is_visual)
    if not view.drop_fraction:
        return is_kept
    visual_indices = is_visual.nonzero()[:, 0]
    generator = torch.Generator().manual_seed(view.drop_seed)
    order = torch.randperm(len(visual_indices), generator=generator)
    drop_count = int(len(visual_indices) * view.drop_fraction)
    return is_kept.index_fill_(0, visual_indices[order[:drop_count]], False)


def _input_ids(response: Response) -> TokenIds:
    """Return the tokens of a response that are fed to the model: all but the last, which predicts nothing.

    A response of one token would leave nothing, so it gets one dummy token.
    """
    return response.token_ids[:-1] or _DUMMY_INPUT


def _concatenate(
    prompts: list[_PromptTokens], inputs: list[list[TokenIds]], multiple: int
) -> tuple[Tensor, Tensor, int]:
    """Join all prompts, then each prompt's `inputs`, then zeros up to a `multiple` of tokens.

    Returns:
        The token ids [tokens], their positions [3, tokens], and the number of padding tokens.
    """
    token_ids = [prompt.token_ids for prompt in prompts]
    positions = [prompt.positions for prompt in prompts]
    for prompt, sequences in zip(prompts, inputs, strict=True):
        for sequence in sequences:
            token_ids.append(torch.tensor(sequence))
            positions.append(prompt.next_position + torch.arange(len(sequence)).expand(3, -1))

    length = sum(map(len, token_ids))
    padding = torch.zeros(-length % multiple, dtype=torch.long)
    token_ids.append(padding)
    positions.append(padding.expand(3, -1))
    return torch.cat(token_ids), torch.cat(positions, dim=1), len(padding)


def _predictions(
    jobs: list[Job], prompt_lengths: list[int], inputs: list[list[TokenIds]]
) -> tuple[Tensor, Tensor]:
    """Return the index in the packed sequence that predicts each response token, and those tokens.

    Both are [labels]. A response's first token is predicted by its prompt's last token, and each other by
    the token before it. `inputs` has each job's distinct responses, which follow all the prompts.
    """
    rows: list[int] = []
    labels: list[int] = []
    prompt_end = 0
    next_input_row = sum(prompt_lengths)
    for index, job in enumerate(jobs):
        prompt_end += prompt_lengths[index]
        first_row_of = {}
        for sequence in inputs[index]:
            first_row_of[sequence] = next_input_row
            next_input_row += len(sequence)
        for response in job.group.responses:
            first_row = first_row_of[_input_ids(response)]
            rows.append(prompt_end - 1)
            rows.extend(range(first_row, first_row + len(response.token_ids) - 1))
            labels.extend(response.token_ids)
    return torch.tensor(rows, dtype=torch.long), torch.tensor(labels, dtype=torch.long)


def _in_shard(rows: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """Select those of `rows`, token indices in the packed sequence, that lie in this context rank's shard.

    Returns:
        The selected rows, counted from the shard's start, and their indices in `rows`.
    """
    shard_length = segments.context.shard_length(segments.all.total)
    is_local = rows // shard_length == segments.context.rank
    indices = is_local.nonzero()[:, 0]
    return rows[indices] % shard_length, indices
