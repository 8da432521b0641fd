"""Encodes prompts' images, and remembers what a frozen encoder made of them."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from megatron_opdv.data.types import Prompt
from megatron_opdv.models.flops import Flops
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.clock import Clock


class FeatureCache:
    """The most recently used outputs of one frozen encoder, in host memory."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes * 2**20
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, prompt: Prompt, encode: Callable[[], Tensor], keep: bool) -> Tensor:
        """The features that it holds, on the host; else those that `encode` makes."""
        key = _key(prompt)
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key]
        features = encode()
        if keep:
            self._features[key] = features.cpu()
            self._room -= features.nbytes
        while self._room < 0:
            self._room += self._features.popitem(last=False)[1].nbytes
        return features


class Vision:
    """All ranks of a first stage must make the same calls, as the encoder is tensor-parallel."""

    def __init__(self, cache: FeatureCache | None, clock: Clock, flops: Flops) -> None:
        self._cache, self._clock, self._flops = cache, clock, flops
        self.flops = 0.0  # of the images really encoded, since someone last set it to zero

    def features(
        self, model: VisionLanguageModel, prompts: Sequence[Prompt], keep: Sequence[bool] | None = None
    ) -> Tensor | None:
        """[levels, visual tokens of all the prompts, hidden], or None where they have no image.

        `keep` says of each prompt whether it may come again, and so is worth remembering.
        """
        pairs = [pair for pair in zip(prompts, keep or [True] * len(prompts), strict=True) if pair[0].pixels]
        if not pairs:
            return None
        with self._clock("vision"):
            if self._cache is None:
                encoded = self._encode(model, [prompt for prompt, _ in pairs])
            else:
                # One prompt at a time, so that no result depends on what the cache held.
                each = (self._cache.get(p, partial(self._encode, model, [p]), kept) for p, kept in pairs)
                device = model.embedding.weight.device
                encoded = torch.cat([features.to(device, non_blocking=True) for features in each], dim=1)
            projected = model.projector(encoded)
        # A lone linear layer after a frozen encoder needs no gradient of its input.
        passes = 2 if isinstance(model.projector, nn.Linear) and not encoded.requires_grad else 3
        self.flops += self._flops.projector(projected.shape[1]) * (passes if projected.requires_grad else 1)
        return projected

    def _encode(self, model: VisionLanguageModel, prompts: list[Prompt]) -> Tensor:
        encoded = model.encoder([prompt.pixels for prompt in prompts])
        patches = (count for prompt in prompts for count in model.family.patches(prompt.pixels))
        self.flops += self._flops.encoder(patches) * (3 if encoded.requires_grad else 1)
        return encoded


def _key(prompt: Prompt) -> bytes:
    digest = hashlib.sha256()
    for tensor in prompt.pixels.values():
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
