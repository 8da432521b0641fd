"""What `train_each` starts. A command may end in the name of one of JOBS, to do that instead of training."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_opdv.errors import OpdvError
from megatron_opdv.models.experts.forms import in_form
from megatron_opdv.models.weights import gather_tensors
from megatron_opdv.training.batches.packing import Job, make_packs
from megatron_opdv.training.loop import Trainer, train
from megatron_opdv.training.pipeline import run_packs
from megatron_opdv.training.planning.arguments import parse_settings
from megatron_opdv.training.planning.plan import plan_run


def save_logits(trainer):
    plan, world, model, found = trainer.plan, trainer.world, trainer.student.model, {}

    def keep(pack, hidden):
        shard = hidden @ model.head_weight.T
        shards = [torch.empty_like(shard) for _ in range(world.dims.tensor.size())]
        dist.all_gather(shards, shard, group=world.dims.tensor)
        logits = torch.cat(shards, 1)[:, : plan.source.vocab_size].cpu()
        parts = logits.split([sum(job.group.lengths) for job in pack.jobs])
        found.update({job.group.row.index: part for job, part in zip(pack.jobs, parts, strict=True)})

    jobs = [Job(group, group.prompt) for group in trainer.rollouts.generate(1).groups]
    with torch.no_grad():
        run_packs(model, trainer.vision, make_packs(jobs, model, plan.settings), keep)
    whole = {row: part for each in world.all_gather(found) for row, part in each.items()}
    if world.rank == 0:
        torch.save(whole, plan.settings.save / "logits.pt")


def save_pushed(trainer):
    tensors = dict(
        in_form(gather_tensors(trainer.student.model, lambda _: True), trainer.plan.source.expert_form)
    )
    assert bool(tensors) == (trainer.world.rank == 0)
    if tensors:
        torch.save(tensors, trainer.settings.save / "pushed.pt")


def late_gathers(trainer):
    """The student's gather starts only once it is awaited, so whatever reads too early gets old weights."""
    trainer.student.optimizer.ddp.start_param_sync = lambda: None
    for step in range(1, trainer.settings.train_iters + 1):
        trainer.step(step)
    assert trainer.student.optimizer._reductions[0]._started > 3  # buckets left during the backward pass
    trainer.save(step)


def three_steps(trainer):
    """Saves only what is compared: saving takes longer than a step."""
    for step in (1, 2, 3):
        trainer.step(step)
        if step != 2:
            trainer.save(step)


def everything(trainer):
    save_logits(trainer)
    trainer.save(0)
    three_steps(trainer)


JOBS = {job.__name__: job for job in (save_logits, save_pushed, late_gathers, three_steps, everything)}


def main(folder):
    errors = []
    for command in json.loads((folder / "commands.json").read_text()):
        try:
            if command[-1] in JOBS:
                with ExitStack() as stack:
                    JOBS[command[-1]](Trainer(*plan_run(parse_settings(command[:-1]), stack), stack))
            else:
                train(parse_settings(command))
            errors.append(None)
        except OpdvError as error:
            errors.append(str(error))
    if dist.get_rank() == 0:
        (folder / "errors.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
