"""A few training rows that the student answers again and again, to show whether it is getting worse.

A row with an answer is marked `correct`. One without is marked twice. It `agrees` if the student says what
the starting model said with the teacher's view. It is `sound` if the response ends, and is not one that the
student gives whatever the image.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.rollout.protocol import Response
from megatron_opdv.scoring.answers import same_answer, solves
from megatron_opdv.scoring.text import normalize
from megatron_opdv.storage import Record
from megatron_opdv.training.planning.plan import Plan

PROBE_ROWS = 32
_FEWEST_ROWS = 8  # with fewer, no fall could be told from chance
_FEWEST_STEPS = 3

# From rows' indices, and the view of each, to the greedy responses of those that have one.
type Answer = Callable[[Sequence[int], Callable[[Sample], View | None]], dict[int, Response]]


def is_due(settings: Settings, step: int) -> bool:
    """Ten times in a short run. In a long one, so seldom that it adds a twentieth to the prompts."""
    seldom = math.ceil(20 * PROBE_ROWS / settings.global_batch_size)
    interval = max(2, min(math.ceil(settings.train_iters / 10), seldom))
    return step % interval == 0 or step == settings.train_iters


def probe_rows(plan: Plan) -> list[int]:
    """The first rows that the run trains on. There are none where it is too small to probe."""
    if plan.data.replay or not plan.needs_sampler or plan.settings.train_iters < _FEWEST_STEPS:
        return []
    indices: dict[int, None] = {}
    for step in range(1, min(plan.settings.train_iters, PROBE_ROWS) + 1):
        indices.update(dict.fromkeys(row for _, row in plan.data.schedule.rows(step)))
    return sorted(list(indices)[:PROBE_ROWS]) if len(indices) >= _FEWEST_ROWS else []


def first_probe(plan: Plan, answer: Answer, indices: Sequence[int]) -> list[Record]:
    """The starting model's records for these rows."""

    def teacher_view(sample: Sample) -> View | None:
        views = plan.method.teacher_views(sample, 1)
        if not views:
            return None
        view = views[0].with_context(sample.row.context)
        is_planned_for = plan.data.prompts.length(view) <= plan.data.longest_prompt
        return view if is_planned_for and view != original_view(sample) else None

    rows = plan.data.schedule.checked.rows
    unanswered = [index for index in indices if not rows[index].answers]
    references: dict[int, str | None] = dict.fromkeys(indices)
    for index, response in answer(unanswered, teacher_view).items():
        if not response.truncated:
            references[index] = plan.data.prompts.decode(response.token_ids)
    return probe(plan, answer, references)


def probe(plan: Plan, answer: Answer, references: dict[int, str | None]) -> list[Record]:
    """The student's records for the rows of `references`, which holds the teacher's answer to each."""
    checked = plan.data.schedule.checked
    responses = answer([index for index in references if index in checked.lengths], original_view)
    texts = {index: plan.data.prompts.decode(response.token_ids) for index, response in responses.items()}
    counts = Counter(map(normalize, texts.values()))
    expected = Counter(normalize(text) for text in references.values() if text)
    most_alike = 2 * max(expected.values(), default=1) + 1

    records = []
    for index, text in texts.items():
        row = checked.rows[index]
        record: Record = {"row": index, "text": text, "reference": references[index]}
        if row.answers:
            record["correct"] = solves(text, row)
        else:
            is_whole = bool(text.strip()) and not responses[index].truncated
            record["sound"] = is_whole and counts[normalize(text)] <= most_alike
            # A teacher that says the same of every image is nothing to agree with.
            if (reference := references[index]) and len(expected) > 1:
                record["agrees"] = same_answer(text, reference, row.problem)
        records.append(record)
    return records
