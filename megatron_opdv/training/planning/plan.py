"""All that is known and checked before any weights load: model, layout, data, folder and servers."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.flags import dashed
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.methods.base import METHODS, Method
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.fit import fitted
from megatron_opdv.models.hub import HfModel, find_model
from megatron_opdv.models.weights import check_tensors
from megatron_opdv.rollout.replay import ReplayEngine
from megatron_opdv.rollout.vllm.engine import VllmEngine
from megatron_opdv.run import start as run_start
from megatron_opdv.training.batches.schedule import CheckedRows, Schedule


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: HfModel
    family: Family
    method: Method
    prompts: PromptBuilder
    teacher_prompts: PromptBuilder
    schedule: Schedule
    held_out: CheckedRows | None
    replay: ReplayEngine | None
    identity: dict[str, Any]
    start: Checkpoint | None
    spared: tuple[int, ...] = ()  # steps whose checkpoints are never deleted
    servers: VllmEngine | None = None  # on each replica's first rank

    @property
    def needs_sampler(self) -> bool:
        return bool(self.held_out) or (self.method.samples and not self.replay)


def world_size(settings: Settings) -> int:
    """Outside torchrun, a dry run plans for one replica."""
    alone = settings.layout.replica_size if settings.dry_run else 1
    return settings.world_size or int(os.environ.get("WORLD_SIZE", alone))


def plan_dry_run(settings: Settings) -> Plan:
    """Check in one process, writing nothing and fetching no weights."""
    plan = _plan(*_fit(settings), None)
    if start := run_start.find_start(plan.settings, plan.identity):
        start.verify()
    return _starting_at(replace(plan, start=start, spared=tuple(run_start.spared_steps(settings))))


def plan_run(settings: Settings, stack: ExitStack) -> tuple[Plan, World]:
    settings, source, family = _fit(settings)
    longest = max(
        60 * settings.distributed_timeout_minutes,
        2 * settings.servers.longest_wait if settings.servers else 0,
    )
    world = World(settings.layout, timedelta(seconds=longest))
    plan = _plan(settings, source, family, world)
    with world.failing_together():
        if world.rank == 0:
            stack.enter_context(run_start.lock(settings.save))
    with world.failing_together():
        check_tensors(family, source)
        identity = plan.identity | {"hf_model": source.fingerprint}
        start = run_start.find_start(plan.settings, identity)
        spared = tuple(run_start.spared_steps(settings))
        if start:
            start.verify(world.rank, world.size)
        servers = _check_servers(plan, world) if settings.servers and world.leads_replica else None
    return _starting_at(replace(plan, identity=identity, start=start, spared=spared, servers=servers)), world


def _starting_at(plan: Plan) -> Plan:
    if plan.start and plan.start.left_out is not None:
        plan.schedule.keep_order(plan.start.left_out)
    _check_replay_covers(plan)
    return plan


def _fit(settings: Settings) -> tuple[Settings, HfModel, Family]:
    source = find_model(settings.hf_model)
    family = family_of(source.config)
    return replace(settings, layout=fitted(settings.layout, family, world_size(settings))), source, family


def _plan(settings: Settings, source: HfModel, family: Family, world: World | None) -> Plan:
    rows = open_rows(settings.data_path, settings.box_format, settings.column)
    prompts = teacher_prompts = PromptBuilder(source.folder, settings.image_limits)
    if settings.teacher_max_pixels:
        teacher_prompts = PromptBuilder(source.folder, settings.teacher_image_limits)
    replay = None
    if settings.replay_rollouts:
        replay = ReplayEngine(
            settings.replay_rollouts, len(rows), source.vocab_size, source.end_ids, rows.fingerprint
        )
        settings = _follow_replay(settings, replay)
    method = METHODS[settings.method](settings)
    schedule = Schedule(
        CheckedRows(rows, method.row_check(prompts, teacher_prompts), settings, world), settings, replay
    )
    held_out = None
    if settings.valid_data_path:
        check = RowCheck(needs_answer=True, prompts=prompts, max_prompt_length=settings.max_prompt_length)
        held_out = CheckedRows(
            open_rows(settings.valid_data_path, settings.box_format, settings.column), check, settings, world
        )
        held_out.check(list(range(len(held_out.rows))))
        held_out.require_a_good_row()
    identity = run_start.identity(settings, None, rows.fingerprint, prompts.fingerprint)
    return Plan(
        settings,
        source,
        family,
        method,
        prompts,
        teacher_prompts,
        schedule,
        held_out,
        replay,
        identity,
        None,
    )


def _follow_replay(settings: Settings, replay: ReplayEngine) -> Settings:
    """Saved rollouts decide the sizes; a flag that gives one is a limit that they must keep."""
    assert settings.replay_rollouts
    if settings.replay_rollouts.resolve().is_relative_to((settings.save / "rollouts").resolve()) or (
        settings.replay_rollouts.resolve() == settings.save.resolve()
    ):
        raise UserError(
            "--replay-rollouts names the rollouts that this run would overwrite. Choose another --save."
        )
    sizes = {"global_batch_size": replay.most_rows, "rollouts_per_prompt": replay.most_responses}
    for name, size in (sizes | {"max_response_length": replay.longest}).items():
        if name in settings.given and size > getattr(settings, name):
            raise UserError(
                f"{dashed(name)} is {getattr(settings, name)}, but the saved rollouts need {size}; remove it."
            )
    return settings if "train_iters" in settings.given else replace(settings, train_iters=replay.steps[-1])


def _check_replay_covers(plan: Plan) -> None:
    steps = range(plan.start.step + 1 if plan.start else 1, plan.settings.train_iters + 1)
    if plan.replay and (missing := next((step for step in steps if step not in plan.replay.steps), None)):
        raise UserError(f"--replay-rollouts has nothing for step {missing}. Add it, or lower --train-iters.")


def _check_servers(plan: Plan, world: World) -> VllmEngine:
    settings, checked = plan.settings, plan.schedule.checked
    assert settings.servers
    engine = VllmEngine(settings.servers, plan.source, plan.prompts, push_dir=settings.save / "push")
    # The longest prompt has the largest image, where a server's other limits would show.
    for index in (
        sorted(checked.lengths, key=lambda index: -checked.lengths[index]) if world.rank == 0 else []
    ):
        try:
            prompt = plan.prompts.build(original_view(Sample(checked.rows[index])))
        except RowError:
            continue  # its step will report it
        engine.check(prompt, len(prompt.token_ids) + settings.max_response_length)
        break
    return engine
