"""Encodes prompts' images, and remembers what a frozen encoder made of them."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from megatron_opdv.data.types import Prompt
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.clock import Clock


class FeatureCache:
    """The most recently used outputs of one frozen encoder, in host memory."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes * 2**20
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def encode(self, model: VisionLanguageModel, prompt: Prompt, keep: bool) -> Tensor:
        key = _key(prompt)
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key].to(model.embedding.weight.device)
        features = model.encoder([prompt.pixels])
        if keep:
            self._features[key] = features.cpu()
            self._room -= features.nbytes
        while self._room < 0:
            self._room += self._features.popitem(last=False)[1].nbytes
        return features


class Vision:
    """All ranks of a first stage must make the same calls, as the encoder is tensor-parallel."""

    def __init__(self, cache: FeatureCache | None, clock: Clock) -> None:
        self._cache, self._clock = cache, clock

    def features(
        self, model: VisionLanguageModel, prompts: Sequence[Prompt], fleeting: Collection[int] = ()
    ) -> Tensor | None:
        """[levels, visual tokens of all the prompts, hidden], or None where they have no image.

        The prompts at the `fleeting` places will not come again, and are not remembered.
        """
        keeps = [place not in fleeting for place, prompt in enumerate(prompts) if prompt.pixels]
        prompts = [prompt for prompt in prompts if prompt.pixels]
        if not prompts:
            return None
        with self._clock("vision"):
            if self._cache is None:
                return model.projector(model.encoder([prompt.pixels for prompt in prompts]))
            # One prompt at a time, so that no result depends on what the cache held.
            encoded = [self._cache.encode(model, *each) for each in zip(prompts, keeps, strict=True)]
            return model.projector(torch.cat(encoded, dim=1))


def _key(prompt: Prompt) -> bytes:
    digest = hashlib.sha256()
    for tensor in prompt.pixels.values():
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
