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
    """The most recently used outputs of one frozen encoder, in host memory."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes * 2**20
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, prompt: KeyedPrompt, encode: Callable[[], Tensor]) -> Tensor:
        """The features that it holds, on the host; else those that `encode` makes."""
        key = prompt.key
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
    """All ranks of a first stage must make the same calls, as the encoder is tensor-parallel."""

    def __init__(self, cache: FeatureCache | None, meter: Meter) -> None:
        self._cache, self._meter = cache, meter

    def features(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
        """[levels, visual tokens of all the prompts, hidden], or None where they have no image."""
        if not (prompts := [prompt for prompt in prompts if prompt.pixels]):
            return None
        with self._meter("vision"):
            if self._cache is None:
                encoded = self._encode(model, prompts)
            else:
                # One prompt at a time, so that no result depends on what the cache held.
                keyed = cast(list[KeyedPrompt], prompts)
                each = (self._cache.get(prompt, partial(self._encode, model, [prompt])) for prompt in keyed)
                encoded = torch.cat(
                    [features.to(model.device, non_blocking=True) for features in each], dim=1
                )
            projected = model.projector(encoded)
        # A lone linear layer after a frozen encoder needs no gradient of its input.
        passes = model.flops.passes - (isinstance(model.projector, nn.Linear) and not encoded.requires_grad)
        flops = model.flops.projector(projected.shape[1])
        self._meter.sums["flops"] += flops * (passes if projected.requires_grad else 1)
        return projected

    def _encode(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor:
        encoded = model.encoder([prompt.pixels for prompt in prompts])
        patches = (count for prompt in prompts for count in model.family.patches(prompt.pixels))
        self._meter.sums["flops"] += model.flops.encoder(patches, encoded.requires_grad)
        return encoded


def with_key(prompt: Prompt, recurs: bool) -> KeyedPrompt:
    digest = hashlib.sha256()
    for tensor in prompt.pixels.values():
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return KeyedPrompt(prompt.view, prompt.token_ids, prompt.pixels, digest.digest(), recurs)
