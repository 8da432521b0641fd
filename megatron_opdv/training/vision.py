"""Encodes prompts' images, and remembers what a frozen encoder made of them."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from megatron_opdv.data.types import Prompt
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.batch import KeyedPrompt
from megatron_opdv.training.meter import Meter


class FeatureCache:
    """The most recently used outputs of frozen encoders, in host memory."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes * 2**20
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, owner: bytes, prompt: KeyedPrompt, encode: Callable[[], Tensor]) -> Tensor:
        """The features that it holds, on the host; else those that `encode` makes."""
        key = owner + prompt.key
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key]
        features = encode()
        if prompt.recurs:
            self._features[key] = features.cpu()
            self._room -= features.nbytes
        while self._room < 0:
            self._room += self._features.popitem(last=False)[1].nbytes
        return features


class Vision:
    """All ranks of a first stage must make the same calls, as they share the encoder and its images."""

    def __init__(self, cache: FeatureCache | None, meter: Meter, owner: bytes = b"") -> None:
        self._cache, self._meter, self._owner = cache, meter, owner

    def features(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
        """[levels, visual tokens of all the prompts, hidden], or None where they have no image."""
        if not (prompts := [prompt for prompt in prompts if prompt.pixels]):
            return None
        with self._meter("vision"):
            if self._cache is None:
                pieces = [self._encode(model, prompts)]
            else:
                # One prompt at a time, so that no result depends on what the cache held.
                keyed = cast(list[KeyedPrompt], prompts)
                each = (
                    self._cache.get(self._owner, prompt, partial(self._encode, model, [prompt]))
                    for prompt in keyed
                )
                pieces = [features.to(model.device, non_blocking=True) for features in each]
            lengths, encoded = (
                [piece.shape[1] for piece in pieces],
                torch.cat(pieces, 1) if pieces[1:] else pieces[0],
            )
            del pieces
            projected = model.projector(encoded)
            if model.dims.context.size > 1:
                together = [prompts] if self._cache is None else [[prompt] for prompt in prompts]
                projected = _gathered(model, projected, together, lengths)
        # A lone linear layer after a frozen encoder needs no gradient of its input.
        passes = model.flops.passes - (isinstance(model.projector, nn.Linear) and not encoded.requires_grad)
        flops = model.flops.projector(projected.shape[1])
        self._meter.sums["flops"] += flops * (passes if projected.requires_grad else 1)
        return projected

    def _encode(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor:
        encoded = model.encoder([prompt.pixels for prompt in prompts], model.dims.context)
        patches = (count for prompt in prompts for count in model.family.patches(prompt.pixels))
        self._meter.sums["flops"] += model.flops.encoder(patches, encoded.requires_grad)
        return encoded


def _gathered(
    model: VisionLanguageModel, own: Tensor, passes: Sequence[Sequence[Prompt]], lengths: list[int]
) -> Tensor:
    """The encoder has cut each of its passes over the context, and padded it."""
    counts = (sum(model.family.visual_tokens(prompt.pixels) for prompt in each) for each in passes)
    pieces = zip(own.transpose(0, 1).split(lengths), counts, strict=True)
    return torch.cat([model.dims.context.gather(piece)[:count] for piece, count in pieces]).transpose(0, 1)


def with_key(prompt: Prompt, recurs: bool) -> KeyedPrompt:
    digest = hashlib.sha256()
    for tensor in prompt.pixels.values():
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return KeyedPrompt(prompt.view, prompt.token_ids, prompt.pixels, digest.digest(), recurs)
