"""The embedded engine on the student's or the teacher's modules, with prompts divided among context ranks.

The embedded engine is the in-process generation engine, which a run uses in place of vLLM servers.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.config.layout import Layout
from megatron_opdv.data.types import Prompt
from megatron_opdv.distributed.transfers import host_copy
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.rollout.embedded.engine import EmbeddedEngine
from megatron_opdv.rollout.protocol import Request, Rollouts, Sampling
from megatron_opdv.training.batches.engine import TrainingEngine
from megatron_opdv.training.vision import Vision


class ReplicaEngine(EmbeddedEngine, TrainingEngine):
    """Decodes with the tensors of the student or of the teacher, so its weights are always current.

    Args:
        model: This rank's part of that model.
        vision: Encodes the prompts' images.
        budget: The bytes that the KV cache may take.
        keeps_features: Whether `vision` keeps the prompts' features for the step's later pass. That is
            right only while the vision encoder is frozen.
        decoding: Returns a context within which `model` holds the weights to decode with.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        vision: Vision,
        source: HfModel,
        layout: Layout,
        budget: float,
        *,
        keeps_features: bool,
        decoding: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._decoding = decoding
        self._context = model.dims.context
        self._image_features = partial(vision.features, keep=keeps_features)
        # With context parallelism: the features of the prompts that this rank draws for.
        self._host_features: dict[Prompt, Tensor] = {}
        encode = self._image_features if self._context.size == 1 else self._upload_features
        super().__init__(model, source, layout, budget, encode)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Return the responses to this replica's requests, on all of its ranks."""
        with self._decoding():
            if self._context.size == 1:
                return super().generate(requests, sampling)
            return self._generate_across_context_ranks(requests, sampling)

    def _generate_across_context_ranks(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Divide the requests among the context ranks, decode them, and all-gather the responses.

        Each context rank has all the weights, so it can decode alone.
        """
        ranks = self._context.size
        if self.model.pre_process:
            self._encode_ahead(requests)
        local_requests = requests[self._context.rank :: ranks]
        local_rollouts = super().generate(local_requests, sampling)
        self._host_features.clear()

        rollouts_by_rank = [local_rollouts] * ranks
        dist.all_gather_object(rollouts_by_rank, local_rollouts, group=self._context.group)
        return [rollouts_by_rank[index % ranks][index // ranks] for index in range(len(requests))]

    @torch.no_grad()
    def _encode_ahead(self, requests: Sequence[Request]) -> None:
        """Encode each image on all context ranks together, as in training.

        The rank that will draw for a prompt keeps its features, on the host.
        """
        model = self.model
        with model.evaluating():
            for index, request in enumerate(requests):
                features = self._image_features(model, [request.prompt])
                is_local = index % self._context.size == self._context.rank
                if features is not None and is_local:
                    self._host_features[request.prompt] = host_copy(features, model.device)

    def _upload_features(self, model: VisionLanguageModel, prompts: Sequence[Prompt]) -> Tensor | None:
        """Return what `_encode_ahead` kept for these prompts, [levels, visual tokens, hidden], or None."""
        on_host = [self._host_features[prompt] for prompt in prompts if prompt.pixels]
        if not on_host:
            return None
        uploaded = [features.to(model.device, non_blocking=True) for features in on_host]
        return torch.cat(uploaded, dim=1)
