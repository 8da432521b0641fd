"""What the loop needs of a teacher, and the three that exist: none, a frozen model, the student's average."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.distributed.world import World
from megatron_opdv.loss import score_tokens
from megatron_opdv.models.lora.layers import holding_adapters
from megatron_opdv.models.vlm import VisionLanguageModel
from megatron_opdv.models.weights import load_weights
from megatron_opdv.training.batches.batch import Group
from megatron_opdv.training.batches.packing import Job, Pack
from megatron_opdv.training.meter import Meter
from megatron_opdv.training.optimizer.shards import StateDict, buffers_of, write_own
from megatron_opdv.training.pipeline import counted_packs, run_packs
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.student import Student
from megatron_opdv.training.vision import Vision


class ViewScores(NamedTuple):
    """Of each response token of a group, after one of its views."""

    logprobs: Tensor  # on the host
    lse: Tensor
    hidden: Tensor | None  # only for the first view, which the student learns from


type Scored = dict[Group, list[ViewScores]]  # empty but on the last stage


class Teacher(Protocol):
    head_weight: Tensor | None  # on the last stage

    def score(self, groups: list[Group]) -> Scored: ...

    def follow(self) -> None:
        """Called after each step."""

    def state_dict(self) -> StateDict:
        """Its tensors, which a checkpoint saves, and loads in place."""

    def loaded(self, kinds: Collection[str]) -> None:
        """Called once a checkpoint with these kinds of tensor is loaded."""


def score_views(
    model: VisionLanguageModel, groups: list[Group], settings: Settings, vision: Vision, meter: Meter
) -> Scored:
    found: dict[tuple[Group, object], ViewScores] = {}

    def score(pack: Pack, hidden: Tensor) -> None:
        lse, logprobs = score_tokens(hidden, model.head_weight, pack.labels, **model.vocabulary)
        meter.sums["flops"] += model.flops.head(len(pack.labels))
        if settings.teacher_temperature != 1:  # the head is linear; margins stay those of the teacher itself
            hidden = hidden / settings.teacher_temperature
            lse = score_tokens(hidden, model.head_weight, pack.labels, **model.vocabulary)[0]
        pieces = (
            each.split([sum(job.group.lengths) for job in pack.jobs]) for each in (logprobs, lse, hidden)
        )
        for job, own, own_lse, states in zip(pack.jobs, *pieces, strict=True):
            kept = states.clone() if job.prompt is job.group.views[0] else None
            found[job.group, job.prompt] = ViewScores(own, own_lse, kept)

    with meter("teacher"):
        jobs = [Job(group, view) for group in groups for view in dict.fromkeys(group.views)]
        run_packs(model, vision, counted_packs(jobs, model, settings, meter, "teacher"), score)
        # Read back once, after the last pack, so that the GPU never waits for the host between packs.
        on_device = [each.logprobs for each in found.values()]
        on_host = torch.cat(on_device).cpu().split([*map(len, on_device)]) if found else ()
    found = {key: found[key]._replace(logprobs=each) for key, each in zip(found, on_host, strict=True)}
    return {group: [found[group, view] for view in group.views] for group in groups if model.post_process}


class NoTeacher:
    head_weight: Tensor | None = None

    def __init__(self, last_stage: bool) -> None:
        self._last_stage = last_stage

    def score(self, groups: list[Group]) -> Scored:
        return {group: [] for group in groups if self._last_stage}

    def follow(self) -> None:
        pass

    def state_dict(self) -> StateDict:
        return {}

    def loaded(self, kinds: Collection[str]) -> None:
        pass


class FrozenTeacher(NoTeacher):
    """Another model, cut over the same ranks. It has no state: a resume loads it from its source again."""

    def __init__(self, plan: Plan, world: World, vision: Vision, meter: Meter) -> None:
        self._settings, self._vision, self._meter = plan.settings, vision, meter
        self._model = VisionLanguageModel(plan.family, plan.settings.layout, world.dims)
        load_weights(self._model.to(world.device).requires_grad_(False).eval(), plan.source)
        self.head_weight = self._model.head_weight if self._model.post_process else None

    def score(self, groups: list[Group]) -> Scored:
        return score_views(self._model, groups, self._settings, self._vision, self._meter)


class EmaTeacher:
    """Has its own values of what trains, and borrows the student's modules and frozen weights to score.

    The average is float32, as bf16 would round its small moves away, and is sharded like Adam's state.
    """

    def __init__(self, settings: Settings, student: Student, vision: Vision, meter: Meter) -> None:
        self._settings, self._vision, self._meter = settings, vision, meter
        self._model, self._optimizer, self._shards = (
            student.model,
            student.optimizer,
            student.optimizer.shards,
        )
        self._values, self._buckets = self._allocate()
        self._gathering: list[Any] = []
        self._average = [
            shard.of(each).to(shard.master) for shard, each in zip(self._shards, self._values, strict=True)
        ]
        self.loaded(())
        with self.in_model():
            self.head_weight = self._model.head_weight.detach() if self._model.post_process else None

    def score(self, groups: list[Group]) -> Scored:
        with self.in_model(), torch.no_grad(), holding_adapters(self._model):
            return score_views(self._model, groups, self._settings, self._vision, self._meter)

    def follow(self) -> None:
        if self._updates != self._optimizer.updates:  # else the step was skipped
            with self._meter("optimizer"):
                self._wait()
                torch._foreach_lerp_(self._average, self._masters(), self._settings.teacher_ema_rate)
                self._write_values()

    def state_dict(self) -> StateDict:
        self._wait()  # in float32 the average lies in the buffers that are being gathered
        return {"teacher": self._average}

    def loaded(self, kinds: Collection[str]) -> None:
        if "teacher" not in kinds:
            torch._foreach_copy_(self._average, self._masters())
        self._write_values()

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Within the block, the student's modules hold the teacher's values."""
        self._wait()
        students = [shard.parameter.data for shard in self._shards]
        try:
            for shard, value in zip(self._shards, self._values, strict=True):
                shard.parameter.data = value
            with self._model.evaluating():
                yield
        finally:
            for shard, value in zip(self._shards, students, strict=True):
                shard.parameter.data = value

    def _write_values(self) -> None:
        """From the average: this rank's shards, and then the others' by one gather for each buffer."""
        self._updates = self._optimizer.updates
        write_own(self._shards, self._average, self._values)
        for group, buckets in self._buckets:
            with dist._coalescing_manager(group, async_ops=True) as gathering:
                for bucket in buckets:
                    dist.all_gather_into_tensor(bucket, bucket.chunk(group.size())[group.rank()], group)
            self._gathering.append(gathering)
        if not self._settings.layout.overlap_param_gather:
            self._wait()

    def _wait(self) -> None:
        while self._gathering:
            self._gathering.pop().wait()

    def _allocate(self) -> tuple[list[Tensor], list[tuple[Any, list[Tensor]]]]:
        """A tensor for each parameter. A sharded optimizer wants them in buffers and buckets like its own."""
        if not self._optimizer.sharded:
            return [torch.empty_like(shard.parameter) for shard in self._shards], []
        values, buckets = {}, []
        for buffer in buffers_of(self._optimizer.ddp):
            flat = torch.zeros_like(buffer.param_data)
            for parameter, (start, end, _) in buffer.param_index_map.items():
                values[parameter] = flat[start:end].view(parameter.shape)
            buckets.append(
                (buffer.data_parallel_group, [flat[start:end] for start, end in buffer.bucket_indices])
            )
        return [values[shard.parameter] for shard in self._shards], buckets

    def _masters(self) -> list[Tensor]:
        return [shard.master.detach().view(-1) for shard in self._shards]
