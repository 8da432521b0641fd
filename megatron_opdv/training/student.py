"""The model that learns, and its training step.

A pack is a packed micro-batch of groups, and a group is one prompt with its responses. The sampler is the
engine that drew those: vLLM, or the "embedded" one that generates in this process.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.methods.base import Method
from megatron_opdv.models.hub import HfModel
from megatron_opdv.models.layers.four_bit import FourBitConverter
from megatron_opdv.models.trainable import Trainable
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weight_gradients import accumulate_weight_gradients
from megatron_opdv.models.weights import load_weights
from megatron_opdv.training.batches.batch import Batch, Group, Stats, Targets
from megatron_opdv.training.batches.packing import Job, Pack
from megatron_opdv.training.expert_load import take_load_metrics, weigh_balance_loss
from megatron_opdv.training.head import PackHead
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.optimizer.optimizer import Optimizer
from megatron_opdv.training.pipeline import counted_packs, run_packs
from megatron_opdv.training.planning.activations import RecomputeAsNeeded
from megatron_opdv.training.vision import Vision

_HEAD_SUMS = ("loss", "head_tokens", "entropy", "gap", "gap_tokens")
_TOKEN_SUMS = ("tokens/student", "tokens/teacher")

# A Counter by the names of _HEAD_SUMS. A value may be a tensor, which avoids a host sync.
type _HeadSums = Any


class Student:
    """This rank's part of the model that trains, with its optimizer. Every rank makes every call.

    Args:
        method: The training method, which chooses the per-token loss.
        world: The process groups and this rank's device.
        source: The Hugging Face model whose weights it starts with.
        trainable: The model's family, and which of its parameters train.
        vision: Runs the vision encoder on a pass's images, through the feature cache.
        meter: Times the step's phases, and sums its metrics.
        recompute: With --recompute-as-needed, what chooses the layers to recompute for each pack.
    """

    def __init__(
        self,
        settings: Settings,
        method: Method,
        world: World,
        *,
        source: HfModel,
        trainable: Trainable,
        vision: Vision,
        meter: Meter,
        recompute: RecomputeAsNeeded | None,
    ) -> None:
        self._settings = settings
        self._method = method
        self._world = world
        self._vision = vision
        self._meter = meter
        self._recompute = recompute
        converters = [FourBitConverter()] if settings.load_in_4bit else []
        self.model = VisionLanguageModel(
            trainable.family, settings.layout, world.dims, trainable.lora, converters
        )
        self.model.to(world.device)
        load_weights(self.model, source)
        for rule, parameter in self.model.mapped_parameters():
            parameter.requires_grad_(rule in trainable)
        self.optimizer = Optimizer(self.model, settings, source)  # reads the float32 master weights too
        # From here on, linear layers add their weight gradients straight into the optimizer's buffer.
        accumulate_weight_gradients(self.model)

    def gathered(self) -> VisionLanguageModel:
        """Wait for any parameter all-gather in flight, and return the model with its current weights."""
        self.optimizer.wait()
        return self.model

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Within the block, `model` has all of the last update, for the embedded engine."""
        self.gathered()
        yield

    def train_step(self, batch: Batch, targets: Targets) -> Stats:
        """Run the batch forward and backward, and update the weights.

        There is no update if the batch has no rows, if the gradient is not finite, or if the sampler's
        log-probabilities have drifted from the student's.
        """
        settings = self._settings
        head_sums: _HeadSums = Counter()
        with self._meter("student"):
            self.optimizer.zero_gradients()
            jobs = [Job(group, group.prompt) for group in batch.groups]
            packs = counted_packs(jobs, self.model, settings, self._meter, "student")
            weigh_balance_loss(packs, settings.moe_aux_loss_coeff, self._world)
            loss = partial(self._loss, batch, targets, head_sums)
            run_packs(self.optimizer.ddp, self._vision, packs, loss, self._recompute)

        sums = self._sum_over_ranks(head_sums)
        # The mean absolute difference between the sampler's log-probabilities and the student's.
        gap = sums["gap"] / sums["gap_tokens"] if sums["gap_tokens"] else None
        # Replayed responses were drawn by other weights, so a gap is expected there.
        drifted = gap is not None and gap > settings.max_logprob_gap and not settings.replay_rollouts
        applies = batch.responses > 0 and not drifted
        lr = self.optimizer.lr
        with self._meter("optimizer"):
            grad_norm = self.optimizer.step() if applies else 0.0
        return Stats(
            sums=sums,
            gap=gap,
            drifted=drifted,
            lr=lr,
            grad_norm=grad_norm,
            updated=applies and math.isfinite(grad_norm),
            expert_load=take_load_metrics(self.model, self._world),
        )

    def _loss(
        self, batch: Batch, targets: Targets, head_sums: _HeadSums, pack: Pack, hidden: Tensor
    ) -> Tensor:
        """Return one micro-batch's share of the step's loss, and add its metrics to `head_sums`.

        Args:
            hidden: The states that predict the pack's response tokens, [response tokens, hidden].
        """
        if not pack.jobs:
            # An empty pack's loss is zero. It involves the LM head's weight, so that the head gets a
            # gradient, and its bucket is reduced when the other replicas' are.
            return hidden.sum() + self.model.head_weight[:0].sum()
        groups = [job.group for job in pack.jobs]
        sampler_logprobs = _sampler_logprobs(groups, hidden.device)
        token_weights = self._token_weights(groups, batch, targets)
        head = PackHead(
            hidden=hidden,
            weight=self.model.head_weight,
            teacher_weight=targets.teacher_head,
            targets=[targets.by_group[group] for group in groups],
            labels=pack.labels,
            token_weights=token_weights.to(hidden.device, non_blocking=True),
            old_logprobs=sampler_logprobs if batch.stale else None,
            options=self.model.vocabulary | {"accumulate_main_grad": True},
        )
        output = self._method.loss(head)

        head_sums["loss"] += output.loss.detach().double()
        head_sums["head_tokens"] += len(output.rows)  # the tokens with a non-zero loss weight
        head_sums["entropy"] += output.entropy.sum()
        if sampler_logprobs is not None:
            head_sums["gap_tokens"] += len(output.rows)
            head_sums["gap"] += (output.logprobs - sampler_logprobs[output.rows]).abs().sum()
        return output.loss

    def _token_weights(self, groups: list[Group], batch: Batch, targets: Targets) -> Tensor:
        """Each response token's weight in the step's loss on this rank: [response tokens], on the host."""
        weights = torch.cat(
            [targets.by_group[group].weights / self._divisors(group, batch) for group in groups]
        )
        context = self._world.dims.context
        if context.size == 1:
            return weights
        # The LM head skips tokens of weight 0. Context ranks all have the same response tokens here, so
        # they share its work: each keeps every `context.size`-th non-zero weight, and zeroes the rest.
        turn = (weights != 0).cumsum(0) % context.size
        return weights * (turn == context.rank)

    def _divisors(self, group: Group, batch: Batch) -> Tensor | int:
        """What the group's token weights are divided by, for a mean over all tokens or over all responses."""
        if self._settings.loss_aggregation == "token":
            return batch.tokens
        lengths = torch.tensor(group.lengths)
        return (lengths * batch.responses).repeat_interleave(lengths)

    def _sum_over_ranks(self, head_sums: _HeadSums) -> dict[str, float]:
        """The whole step's sums, by the names of _HEAD_SUMS and _TOKEN_SUMS, on every rank."""
        dims = self._world.dims
        local = dict.fromkeys(_HEAD_SUMS + _TOKEN_SUMS, 0.0)
        # Tensor ranks have the same figures. Context ranks feed the same packs, but share the head's work.
        if dims.last_stage and dims.tensor.rank() == 0:
            for name in _HEAD_SUMS:
                local[name] = float(head_sums[name])
        if dims.last_stage and dims.is_stage_leader:
            for role, tokens in self._meter.tokens.items():
                local[f"tokens/{role}"] = tokens
        totals = self._world.all_reduce(list(local.values()))
        return dict(zip(local, totals, strict=True))


def _sampler_logprobs(groups: list[Group], device: torch.device) -> Tensor | None:
    """The sampler's log-probability of each response token, or None if some response has none."""
    logprobs: list[float] = []
    for group in groups:
        for response in group.responses:
            if response.logprobs is None:
                return None
            logprobs.extend(response.logprobs)
    return torch.tensor(logprobs).to(device, non_blocking=True)
