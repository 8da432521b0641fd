"""Gives each pass its images' features, with a frozen encoder running once for each image of a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.transfers import Upload, host_copy
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.batch import KeyedPrompt
from megatron_opdv.training.meter import Meter

_ENCODED = "encoded"  # the name under which a prompt's encoder output is uploaded, in place of its pixels


class FeatureCache:
    """Outputs of frozen encoders in host memory, from step to step.

    Once it is full it keeps what it has. Rows come round in cycles, so whatever it dropped to make room
    would be needed again before what took its place.
    """

    def __init__(self, megabytes: int) -> None:
        self._free_bytes = megabytes * 2**20
        self._features: dict[bytes, Tensor] = {}

    def get(self, owner: bytes, prompt: KeyedPrompt, encode: Callable[[], Tensor]) -> Tensor:
        """The features that it holds, on the host; else those that `encode` makes."""
        key = owner + prompt.key
        if key in self._features:
            return self._features[key]
        features = encode()
        if prompt.recurs and features.nbytes <= self._free_bytes:
            self._features[key] = features.cpu()
            self._free_bytes -= features.nbytes
        return features


class _Piece(NamedTuple):
    """One pass of the encoder. Context ranks each have an equal part of its tokens, padded."""

    prompts: list[Prompt]
    encoded: Tensor  # [levels, this rank's visual tokens, width]


class Vision:
    """All ranks of a first stage must make the same calls, as they share the encoder and its images.

    Args:
        owner: Tells this encoder's entries in the cache from another's.
    """

    def __init__(self, cache: FeatureCache | None, meter: Meter, owner: bytes = b"") -> None:
        self._cache = cache
        self._meter = meter
        self._owner = owner
        self._kept: WeakKeyDictionary[Prompt, Tensor] = WeakKeyDictionary()  # on the host, for one step
        self._uploads: dict[Prompt, Upload] = {}

    def features(
        self, model: VisionLanguageModel, prompts: Sequence[Prompt], keep: bool = False
    ) -> Tensor | None:
        """Return [levels, visual tokens of all the prompts, hidden], or None if they have no image.

        Args:
            keep: Hold the encoder's output for as long as each prompt lives. Only for a frozen encoder.
        """
        prompts = [prompt for prompt in prompts if prompt.pixels]
        if not prompts:
            return None
        with self._meter("vision"):
            pieces = self._pieces(model, prompts, keep)
            layout = [(piece.prompts, piece.encoded.shape[1]) for piece in pieces]
            encoded = torch.cat([piece.encoded for piece in pieces], 1) if pieces[1:] else pieces[0].encoded
            del pieces
            projected = model.projector(encoded)
            if model.dims.context.size > 1:
                projected = _gathered(model, projected, layout)
        # A lone linear layer after a frozen encoder needs no gradient of its input.
        passes = model.flops.passes - (isinstance(model.projector, nn.Linear) and not encoded.requires_grad)
        flops = model.flops.projector(projected.shape[1])
        self._meter.sums["flops"] += flops * (passes if projected.requires_grad else 1)
        return projected

    def upload_ahead(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> None:
        """Start to copy to the GPU what the next call of `features` will need for these prompts."""
        if model.device.type != "cuda":
            return
        for prompt in prompts:
            if prompt in self._kept:
                self._uploads[prompt] = Upload({_ENCODED: self._kept[prompt]}, model.device)
            elif prompt.pixels and self._cache is None:
                self._uploads[prompt] = Upload(device_inputs(prompt), model.device)

    def _pieces(self, model: VisionLanguageModel, prompts: list[Prompt], keep: bool) -> list[_Piece]:
        uploaded = {prompt: upload.result() for prompt, upload in self._uploads.items()}
        self._uploads.clear()
        encode = partial(self._encode, model, uploaded)

        # A pass over several prompts is faster, but one from the cache must not depend on its neighbours,
        # and context ranks cannot tell their parts of it apart by prompt.
        by_prompt = self._cache is not None or (keep and model.dims.context.size > 1)
        if not by_prompt and not any(prompt in self._kept for prompt in prompts):
            encoded = encode(prompts)
            if keep:
                counts = [model.family.visual_tokens(prompt.pixels) for prompt in prompts]
                for prompt, own in zip(prompts, encoded.split(counts, dim=1), strict=True):
                    self._kept[prompt] = host_copy(own, model.device)
            return [_Piece(prompts, encoded)]

        pieces = []
        for prompt in prompts:
            if prompt in self._kept:
                encoded = uploaded[prompt][_ENCODED] if prompt in uploaded else self._kept[prompt]
            elif self._cache is not None and isinstance(prompt, KeyedPrompt):
                encoded = self._cache.get(self._owner, prompt, partial(encode, [prompt]))
            else:
                encoded = encode([prompt])
            if keep and prompt not in self._kept:
                self._kept[prompt] = host_copy(encoded, model.device)
            pieces.append(_Piece([prompt], encoded.to(model.device, non_blocking=True)))
        return pieces

    def _encode(
        self, model: VisionLanguageModel, uploaded: dict[Prompt, dict[str, Tensor]], prompts: list[Prompt]
    ) -> Tensor:
        pixels = [prompt.pixels | uploaded.get(prompt, {}) for prompt in prompts]
        encoded = model.encoder(pixels, model.dims.context)
        patches = (count for prompt in prompts for count in model.family.patches(prompt.pixels))
        self._meter.sums["flops"] += model.flops.encoder(patches, encoded.requires_grad)
        return encoded


def device_inputs(prompt: Prompt) -> dict[str, Tensor]:
    """The tensors of a prompt's images that the encoder uploads. It reads their sizes on the host."""
    return {name: tensor for name, tensor in prompt.pixels.items() if name != "image_grid_thw"}


def with_pinned_images(prompt: Prompt, device: torch.device) -> Prompt:
    pinned = {name: host_copy(tensor, device) for name, tensor in device_inputs(prompt).items()}
    return replace(prompt, pixels=prompt.pixels | pinned)


def _gathered(model: VisionLanguageModel, own: Tensor, layout: list[tuple[list[Prompt], int]]) -> Tensor:
    """All context ranks' tokens without their padding, given each piece's prompts and this rank's length."""
    parts = own.transpose(0, 1).split([length for _, length in layout])
    wholes = []
    for part, (prompts, _) in zip(parts, layout, strict=True):
        count = sum(model.family.visual_tokens(prompt.pixels) for prompt in prompts)
        wholes.append(model.dims.context.all_gather(part)[:count])
    return torch.cat(wholes).transpose(0, 1)
