"""Has the method turn the teacher's scores into a weight and a target for each response token.

A group is one prompt with its responses. A view is the text and images on which the teacher scores those, and
the "distilled" views are the first few, whose logits make up the target. A token's margin is its
log-probability on the first view less that on the second.
"""

import torch
from torch import Tensor

from megatron_opdv.distributed.transfers import host_copy
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import Method, Scores
from megatron_opdv.training.batches.batch import Batch, Group, Target, Targets
from megatron_opdv.training.teacher import Teacher, ViewScores


@torch.no_grad()
def make_targets(method: Method, teacher: Teacher, batch: Batch) -> Targets:
    """Score the batch with the teacher, and return what the student learns from.

    Every rank calls this, but only the last stage gets a target for each of its groups.
    """
    scored = teacher.score(batch.groups, method.distilled_views)
    by_group = {}
    for group in list(scored):
        by_group[group] = _target(method, group, scored.pop(group))  # frees the states that were mixed
    return Targets(by_group, teacher.head_weight)


def _target(method: Method, group: Group, views: list[ViewScores]) -> Target:
    """Return one group's loss weights, and the teacher's hidden states from which the loss makes logits.

    `views` has the teacher's scores after each of the prompts that it was shown.

    Raises UserError if the method does not give one weight for each token.
    """
    logprobs = [list(view.logprobs.split(group.lengths)) for view in views]
    scores = Scores(group.row, group.texts, group.lengths, logprobs, group.agrees_with_glance)
    weights = method.token_weights(scores)
    shapes = [tuple(response_weights.shape) for response_weights in weights]
    if shapes != [(length,) for length in group.lengths]:
        raise UserError(f"--method {method.settings.method} must give one weight for each token.")
    hidden, lse, coefficients = _distilled_states(method, scores, views) if views else (None, None, None)
    return Target(
        weights=torch.cat(weights).float(),
        margins=torch.cat(scores.margins) if len(views) > 1 else None,
        teacher_hidden=hidden,
        teacher_lse=lse,
        teacher_logit_cap=views[0].logit_cap if views else None,
        teacher_coefficients=coefficients,
    )


def _distilled_states(
    method: Method, scores: Scores, views: list[ViewScores]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a `Target`'s `teacher_hidden`, `teacher_lse` and `teacher_coefficients`.

    The target's logits are a weighted sum of the teacher's on several views, divided by a temperature. The
    LM head is linear, so both are applied to its input states. The log-sum-exp is then None, and the loss
    computes it for the tokens with a non-zero loss weight.

    A head that caps its logits is not linear. The loss then gets each view's states, and adds the logits.
    """
    states = [view.hidden for view in views if view.hidden is not None][: method.distilled_views]
    coefficients = [list(of_response) for of_response in method.view_coefficients(scores)]
    if list(map(len, coefficients)) != [len(states)] * len(scores.lengths):
        raise UserError(
            f"--method {method.settings.method} must give each response one coefficient for each of its "
            "`distilled_views`."
        )
    temperature = method.settings.teacher_temperature
    # The usual case: one view as it is, whose log-sum-exp the teacher has already computed.
    if temperature == 1 and all(of_response == [1] for of_response in coefficients):
        return states[0], views[0].lse, None

    by_response = torch.tensor(coefficients, dtype=torch.float32) / temperature
    by_token = by_response.repeat_interleave(torch.tensor(scores.lengths), dim=0)
    device = views[0].lse.device
    by_token = by_token.to(device, non_blocking=True)
    states = [view_states.to(device, non_blocking=True) for view_states in states]
    if views[0].logit_cap is not None:
        return host_copy(torch.stack(states, dim=1), device), None, by_token
    mixed = torch.zeros_like(states[0], dtype=torch.float32)  # large terms cancel, which bf16 would blur
    for index, view_states in enumerate(states):
        mixed.addcmul_(view_states, by_token[:, index, None])
    return host_copy(mixed.to(states[0].dtype), device), None, None
