"""What `train_each` starts. A command may end in the name of one of JOBS, to do that instead of training."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import OpdvError
from megatron_opdv.models.experts.forms import in_form
from megatron_opdv.models.weights import gather_tensors
from megatron_opdv.training.batches.packing import Job, make_packs
from megatron_opdv.training.loop import Trainer, train
from megatron_opdv.training.pipeline import run_packs
from megatron_opdv.training.planning.plan import plan_run


def save_logits(trainer):
    """Write logits.pt: the student's logits [response tokens, vocabulary] of step 1, by row."""
    world = trainer.world
    model = trainer.student.model
    local = {}

    def keep(pack, hidden):
        shard = hidden @ model.head_weight.T
        shards = [torch.empty_like(shard) for _ in range(world.dims.tensor.size())]
        dist.all_gather(shards, shard, group=world.dims.tensor)
        logits = torch.cat(shards, 1)[:, : trainer.plan.source.vocab_size].cpu()
        parts = logits.split([sum(job.group.lengths) for job in pack.jobs])
        for job, part in zip(pack.jobs, parts, strict=True):
            local[job.group.row.index] = part

    jobs = [Job(group, group.prompt) for group in trainer.rollouts.generate(1).groups]
    with torch.no_grad():
        run_packs(model, trainer.vision, make_packs(jobs, model, trainer.settings), keep)
    by_row = {}
    for rank_logits in world.all_gather(local):
        by_row.update(rank_logits)
    if world.rank == 0:
        torch.save(by_row, trainer.settings.save / "logits.pt")


def save_pushed(trainer):
    """Write pushed.pt: the tensors that a push would send to the servers, which only rank 0 gathers."""
    gathered = gather_tensors(trainer.student.model, lambda _: True)
    tensors = dict(in_form(gathered, trainer.plan.source.expert_form))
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
    """The first logits, the checkpoint of step 0, and three steps."""
    save_logits(trainer)
    trainer.save(0)
    three_steps(trainer)


JOBS = {job.__name__: job for job in (save_logits, save_pushed, late_gathers, three_steps, everything)}


def run_command(command):
    """Train with these flags; or if the last word names one of JOBS, give that job the trainer."""
    if command[-1] not in JOBS:
        train(parse_settings(command))
        return
    *flags, job = command
    with ExitStack() as stack:
        plan, world = plan_run(parse_settings(flags), stack)
        JOBS[job](Trainer(plan, world, stack))


def main(folder):
    """Run the commands of commands.json, and write each one's error message, or null, to errors.json."""
    errors = []
    for command in json.loads((folder / "commands.json").read_text()):
        try:
            run_command(command)
            errors.append(None)
        except OpdvError as error:
            errors.append(str(error))
    if dist.get_rank() == 0:
        (folder / "errors.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
