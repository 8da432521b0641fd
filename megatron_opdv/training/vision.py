"""Gives each pass its images' features, with a frozen encoder running once for each image of a step.

An encoder's output is reused in two ways. It is "kept" from generation for the later passes of the same step,
and it is "cached" from step to step, by a hash of the pixels. "Levels" are the encoder's last output and
DeepStack's earlier ones. A "sharp" view shows the whole image at a higher resolution than the student's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.transfers import Upload, host_copy
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.training.batches.batch import KeyedPrompt
from megatron_opdv.training.meter import Meter

_ENCODED = "encoded"  # the name under which a prompt's encoder output is uploaded, in place of its pixels

type _Uploaded = dict[Prompt, dict[str, Tensor]]  # each prompt's tensors that are already on the GPU, by name


class FeatureCache:
    """Outputs of frozen encoders in host memory, from step to step.

    Once it is full it keeps what it has, and evicts nothing. Rows come round in cycles, so whatever it
    evicted would be needed again before what took its place.
    """

    def __init__(self, megabytes: int) -> None:
        self._free_bytes = megabytes * 2**20
        self._features: dict[bytes, Tensor] = {}

    def get(self, owner: bytes, prompt: KeyedPrompt, encode: Callable[[], Tensor]) -> Tensor:
        """Return the prompt's cached features, on the host; else call `encode`, and cache those if they fit.

        A prompt whose pixels will not come again (`recurs` is False) is never cached. New features are
        returned on the device that made them.

        Args:
            owner: Identifies the encoder.
        """
        key = owner + prompt.key
        if key in self._features:
            return self._features[key]
        features = encode()
        if prompt.recurs and features.nbytes <= self._free_bytes:
            self._features[key] = features.cpu()
            self._free_bytes -= features.nbytes
        return features


class _EncoderOutput(NamedTuple):
    """One pass of the encoder. Context ranks each have an equal, padded shard of its tokens."""

    prompts: list[Prompt]
    encoded: Tensor  # [levels, this rank's visual tokens, encoder width]


class Vision:
    """Runs a model's vision encoder and projector, reusing the encoder's output where it can.

    All ranks of a first stage must make the same calls, as they share the encoder and its images.

    Args:
        cache: Keeps a frozen encoder's outputs from step to step.
        owner: Tells this encoder's entries in the cache from another's.
    """

    def __init__(self, cache: FeatureCache | None, meter: Meter, owner: bytes = b"") -> None:
        self._cache = cache
        self._meter = meter
        self._owner = owner
        self._kept: WeakKeyDictionary[Prompt, Tensor] = WeakKeyDictionary()  # encoder outputs, on the host
        self._uploads: dict[Prompt, Upload] = {}  # the copies to the GPU that `upload_ahead` started

    def features(
        self, model: VisionLanguageModel, prompts: Sequence[Prompt], keep: bool = False
    ) -> Tensor | None:
        """Encode and project the prompts' images: [levels, all their visual tokens, hidden], or None.

        Levels after the first are DeepStack's. The result is None if no prompt has an image.

        Args:
            keep: Hold the encoder's output for as long as each prompt lives. Only for a frozen encoder.
        """
        prompts = [prompt for prompt in prompts if prompt.pixels]
        if not prompts:
            return None
        with self._meter("vision"):
            outputs = self._encoder_outputs(model, prompts, keep)
            passes = [(output.prompts, output.encoded.shape[1]) for output in outputs]
            encoded = outputs[0].encoded
            if len(outputs) > 1:
                encoded = torch.cat([output.encoded for output in outputs], dim=1)
            del outputs  # frees the parts before the projector runs
            projected = model.projector(encoded)
            if model.dims.context.size > 1:
                projected = _gather_context_shards(model, projected, passes)
        self._meter.flops.add_projector(model, encoded, projected)
        return projected

    def upload_ahead(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> None:
        """Start to copy to the GPU what the next call of `features` will need for these prompts."""
        if model.device.type != "cuda":
            return
        for prompt in prompts:
            if prompt in self._kept:
                self._uploads[prompt] = Upload({_ENCODED: self._kept[prompt]}, model.device)
            # With a cache, the pixels may not be needed at all.
            elif prompt.pixels and self._cache is None:
                self._uploads[prompt] = Upload(device_inputs(prompt), model.device)

    def _encoder_outputs(
        self, model: VisionLanguageModel, prompts: list[Prompt], keep: bool
    ) -> list[_EncoderOutput]:
        """The encoder's output for the prompts: from one pass over all where possible, else one for each."""
        uploaded = {prompt: upload.result() for prompt, upload in self._uploads.items()}
        self._uploads.clear()

        # One pass over several prompts is faster. But a cached output must not depend on which prompts
        # shared its pass, and a context rank's shard of a shared pass cannot be split by prompt to be kept.
        by_prompt = self._cache is not None or (keep and model.dims.context.size > 1)
        # A sharp view's tiles may be larger than a crop's, and tiles of two sizes cannot share a pass.
        tile_shapes = {prompt.pixels["pixel_values"].shape[2:] for prompt in prompts}
        if by_prompt or len(tile_shapes) > 1 or any(prompt in self._kept for prompt in prompts):
            return [self._output_for(model, uploaded, prompt, keep) for prompt in prompts]

        encoded = self._encode(model, uploaded, prompts)
        if keep:
            counts = [model.family.visual_tokens(prompt.pixels) for prompt in prompts]
            for prompt, part in zip(prompts, encoded.split(counts, dim=1), strict=True):
                self._kept[prompt] = host_copy(part, model.device)
        return [_EncoderOutput(prompts, encoded)]

    def _output_for(
        self, model: VisionLanguageModel, uploaded: _Uploaded, prompt: Prompt, keep: bool
    ) -> _EncoderOutput:
        """The encoder's output for one prompt: kept from earlier in the step, cached, or computed now."""
        encode = partial(self._encode, model, uploaded, [prompt])
        if prompt in self._kept:
            encoded = uploaded[prompt][_ENCODED] if prompt in uploaded else self._kept[prompt]
        elif self._cache is not None and isinstance(prompt, KeyedPrompt):
            encoded = self._cache.get(self._owner, prompt, encode)
        else:
            encoded = encode()
        if keep and prompt not in self._kept:
            self._kept[prompt] = host_copy(encoded, model.device)
        return _EncoderOutput([prompt], encoded.to(model.device, non_blocking=True))

    def _encode(self, model: VisionLanguageModel, uploaded: _Uploaded, prompts: list[Prompt]) -> Tensor:
        """Run the encoder once over the prompts' images: [levels, this rank's visual tokens, width]."""
        pixels = [prompt.pixels | uploaded.get(prompt, {}) for prompt in prompts]
        encoded = model.encoder(pixels, model.dims.context)
        self._meter.flops.add_encoder(model, prompts, encoded)
        return encoded


def device_inputs(prompt: Prompt) -> dict[str, Tensor]:
    """Return the tensors of a prompt's images that the encoder uploads. It reads their sizes on the host."""
    return {name: tensor for name, tensor in prompt.pixels.items() if name != "image_grid_thw"}


def with_pinned_images(prompt: Prompt, device: torch.device) -> Prompt:
    """Return the prompt with its pixels in pinned memory, if `device` is a GPU."""
    pinned = {name: host_copy(tensor, device) for name, tensor in device_inputs(prompt).items()}
    return replace(prompt, pixels=prompt.pixels | pinned)


def _gather_context_shards(
    model: VisionLanguageModel, local: Tensor, passes: list[tuple[list[Prompt], int]]
) -> Tensor:
    """All context ranks' features without their padding, [levels, visual tokens, hidden].

    Args:
        local: This rank's shards of all the encoder's passes, [levels, local tokens, hidden].
        passes: For each pass, its prompts and the length of a rank's shard.
    """
    shards = local.transpose(0, 1).split([length for _, length in passes])
    gathered = []
    for shard, (prompts, _) in zip(shards, passes, strict=True):
        tokens = sum(model.family.visual_tokens(prompt.pixels) for prompt in prompts)
        gathered.append(model.dims.context.all_gather(shard)[:tokens])
    return torch.cat(gathered).transpose(0, 1)
