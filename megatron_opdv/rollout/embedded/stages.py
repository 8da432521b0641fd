"""Runs a pass through all of a model's pipeline stages, outside Megatron's training schedule.

A replica is the ranks that work on the same prompts. With expert parallelism, replicas hold different
experts, so all must run the same number of passes. Of the "levels" of image features, the first replaces
the image tokens' embeddings, and any others are added to the first layers' outputs (DeepStack).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from megatron_opdv.data.types import Prompt
from megatron_opdv.models.layers.context import DecodeContext, PrefillContext
from megatron_opdv.models.vlm import VisionLanguageModel

# From prepared prompts to their images' features, [levels, visual tokens, hidden], or None if they have none.
type Encode = Callable[[VisionLanguageModel, Sequence[Prompt]], Tensor | None]

PREFILL_TOKENS = 4096  # in one pass; a longer prompt goes alone


class Prefilled(NamedTuple):
    """What the prefill of a batch of prompts leaves for decoding."""

    cache: DecodeContext
    last_hidden: Tensor  # [prompts, hidden]: the state of each prompt's last token
    next_positions: Tensor  # [prompts]: the position of each prompt's first response token


def upload(values: Sequence[int] | Tensor, device: torch.device) -> Tensor:
    """Copy integers or a host tensor to the device, without making the host wait."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values)
    return tensor.to(device, non_blocking=True)


def prefill(model: VisionLanguageModel, prompts: Sequence[Prompt], encode: Encode) -> Prefilled:
    """Pass prompts from `Family.prepare` through the model, in chunks, and keep what decoding needs."""
    device = model.device
    cache = PrefillContext()
    last_hidden = []
    next_positions = []
    for chunk in _chunks(prompts):
        token_ids = torch.cat([prompt.token_ids for prompt in chunk])
        positions = [model.family.positions(prompt) for prompt in chunk]
        next_positions += [int(prompt_positions.max()) + 1 for prompt_positions in positions]
        is_visual = token_ids == model.family.config.image_token_id
        visual_rows = is_visual.nonzero()[:, 0]
        lengths = [len(prompt.token_ids) for prompt in chunk]
        cache.start_pass(lengths, device, is_visual)
        visual = encode(model, chunk) if model.pre_process else None
        hidden = forward(
            model,
            upload(token_ids, device),
            upload(torch.cat(positions, dim=1), device),
            cache,
            upload(visual_rows, device),
            visual,
        )
        last_rows = torch.tensor(lengths).cumsum(0) - 1
        last_hidden.append(hidden.index_select(0, upload(last_rows, device)))

    return Prefilled(
        DecodeContext(cache, [len(prompt.token_ids) for prompt in prompts], device),
        torch.cat(last_hidden),
        upload(next_positions, device),
    )


def forward(
    model: VisionLanguageModel,
    token_ids: Tensor,
    positions: Tensor,
    cache: PrefillContext | DecodeContext,
    visual_rows: Tensor | None = None,
    visual: Tensor | None = None,
) -> Tensor:
    """Run one pass through all pipeline stages. Every rank of the replica calls it.

    Args:
        token_ids: [tokens].
        positions: [3, tokens].
        cache: What the attention and recurrent layers read and extend.
        visual_rows: The tokens whose embeddings are image features, [visual tokens].
        visual: Those features, [levels, visual tokens, hidden]. Only the first stage needs them.

    Returns:
        The final hidden states, [tokens, hidden]; before the last stage, [tokens, 0].
    """
    model.all_reduce_max(1)  # tells the replicas that share its experts of this pass
    return _through_stages(model, token_ids, positions, cache, visual_rows, visual)


def serve_other_replicas(model: VisionLanguageModel) -> None:
    """Run passes on a dummy token while another replica, which needs this one's experts, still decodes.

    Before each pass, all replicas that share experts all-reduce 1 if they have work, and 0 if not.
    """
    while model.all_reduce_max(0) == [1]:
        cache = PrefillContext()
        cache.start_pass([1], model.device)  # one sequence of one token
        zero = upload([0], model.device)
        _through_stages(model, zero, zero.expand(3, -1), cache, visual_rows=None, visual=None)


def _through_stages(
    model: VisionLanguageModel,
    token_ids: Tensor,
    positions: Tensor,
    cache: PrefillContext | DecodeContext,
    visual_rows: Tensor | None,
    visual: Tensor | None,
) -> Tensor:
    """Receive the previous stage's output, run this stage, and send its output on. See `forward`."""
    pipeline = model.dims.pipeline
    count = len(token_ids)
    sequence_shards = model.dims.tensor.size() if model.config.sequence_parallel else 1
    # Sequence parallelism splits the tokens evenly over the tensor ranks, so pad them to a multiple.
    padding = -count % sequence_shards
    if padding:
        token_ids = functional.pad(token_ids, (0, padding))
        positions = functional.pad(positions, (0, padding))
    if not model.pre_process:
        shape = (len(token_ids) // sequence_shards, 1, model.input_width)
        received = torch.empty(shape, dtype=model.config.params_dtype, device=model.device)
        dist.recv(received, group=pipeline, group_src=pipeline.rank() - 1)
        model.set_input_tensor([received])
    output = model(token_ids, positions, cache, visual_rows, visual)
    if model.post_process:
        return output[:count]
    dist.send(output.contiguous(), group=pipeline, group_dst=pipeline.rank() + 1)
    return output.new_empty(count, 0)


def _chunks(prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
    """Yield the prompts in order, in lists of at most PREFILL_TOKENS tokens. A longer one goes alone."""
    chunk: list[Prompt] = []
    tokens = 0
    for prompt in prompts:
        if chunk and tokens + len(prompt.token_ids) > PREFILL_TOKENS:
            yield chunk
            chunk = []
            tokens = 0
        chunk.append(prompt)
        tokens += len(prompt.token_ids)
    yield chunk
