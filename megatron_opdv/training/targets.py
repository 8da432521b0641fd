"""Has the method turn the teacher's scores into a weight for each response token."""

import torch

from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import Method, Scores
from megatron_opdv.training.batches.batch import Batch, Group, Target, Targets
from megatron_opdv.training.teacher import Teacher, ViewScores


@torch.no_grad()
def make_targets(method: Method, teacher: Teacher, batch: Batch) -> Targets:
    """Score the batch with the teacher, and return what the student learns from.

    Every rank calls this, but only the last stage gets a target for each of its groups.
    """
    scored = teacher.score(batch.groups)
    by_group = {group: _target(method, group, views) for group, views in scored.items()}
    return Targets(by_group, teacher.head_weight)


def _target(method: Method, group: Group, views: list[ViewScores]) -> Target:
    """One group's token weights and margins, with the teacher's states after its first view."""
    logprobs = [list(view.logprobs.split(group.lengths)) for view in views]
    scores = Scores(group.row, group.texts, group.lengths, logprobs)
    weights = method.token_weights(scores)
    shapes = [tuple(response_weights.shape) for response_weights in weights]
    if shapes != [(length,) for length in group.lengths]:
        raise UserError(f"--method {method.settings.method} must give one weight for each token.")
    return Target(
        weights=torch.cat(weights).float(),
        margins=torch.cat(scores.margins) if len(views) > 1 else None,
        teacher_hidden=views[0].hidden if views else None,
        teacher_lse=views[0].lse if views else None,
    )
