"""What `train_each` starts. A command that ends in `logits` only saves the first step's logits."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_opdv.errors import UserError
from megatron_opdv.quiet import quiet_megatron


def save_logits(settings):
    from megatron_opdv.training.loop import Trainer
    from megatron_opdv.training.packing import Job, make_packs
    from megatron_opdv.training.pipeline import run_packs
    from megatron_opdv.training.plan import plan_run

    def keep(pack, hidden):
        shard = hidden @ model.head_weight.T
        shards = [torch.empty_like(shard) for _ in range(world.tensor.size())]
        dist.all_gather(shards, shard, group=world.tensor)
        logits = torch.cat(shards, 1)[:, : plan.source.vocab_size].cpu()
        for job, part in zip(
            pack.jobs, logits.split([sum(job.group.lengths) for job in pack.jobs]), strict=True
        ):
            found[job.group.row.index] = part

    with ExitStack() as stack:
        plan, world = plan_run(settings, stack)
        trainer = Trainer(plan, world, stack)
        model, found = trainer.student.model, {}
        jobs = [Job(group, group.prompt) for group in trainer.rollouts.generate(1).groups]
        with torch.no_grad():
            run_packs(model, trainer.vision, make_packs(jobs, plan.family, settings, world.device), keep)
        whole = {row: part for each in world.exchange(found) for row, part in each.items()}
        if world.rank == 0:
            torch.save(whole, settings.save / "logits.pt")


def main(folder):
    quiet_megatron()
    from megatron_opdv.arguments import parse_settings
    from megatron_opdv.training.loop import train

    errors = []
    for command in json.loads((folder / "commands.json").read_text()):
        try:
            if command[-1] == "logits":
                save_logits(parse_settings(command[:-1]))
            else:
                train(parse_settings(command))
            errors.append(None)
        except UserError as error:
            errors.append(str(error))
    if dist.get_rank() == 0:
        (folder / "errors.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
