"""Has the method turn the teacher's scores into a weight for each response token."""

import torch

from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import Method, Scores
from megatron_opdv.training.batches.batch import Batch, Group, Target, Targets
from megatron_opdv.training.teacher import Teacher, ViewScores


@torch.no_grad()
def make_targets(method: Method, teacher: Teacher, batch: Batch) -> Targets:
    scored = teacher.score(batch.groups)
    return Targets(
        {group: _target(method, group, each) for group, each in scored.items()}, teacher.head_weight
    )


def _target(method: Method, group: Group, views: list[ViewScores]) -> Target:
    logprobs = [list(view.logprobs.split(group.lengths)) for view in views]
    scores = Scores(group.row, group.texts, group.lengths, logprobs)
    weights = method.token_weights(scores)
    if [tuple(each.shape) for each in weights] != [(length,) for length in group.lengths]:
        raise UserError(f"--method {method.settings.method} must give one weight for each token.")
    margins = torch.cat(scores.margins) if len(views) > 1 else None
    hidden, lse = (views[0].hidden, views[0].lse) if views else (None, None)
    return Target(torch.cat(weights).float(), margins, hidden, lse)
