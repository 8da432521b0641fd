"""The probe: a few training rows that the student answers at intervals, to show whether it is getting worse.

A row with an answer is marked `correct`. One without is marked twice. It `agrees` if the student says what
the starting model said with the teacher's view. It is `sound` if the response ends, and is not one that the
student gives whatever the image.

A view is the text and images that a model is shown. A sharp view is the whole image at a higher resolution
than the student's. `row.problem` is a row's question.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.types import View
from megatron_opdv.data.views import Sample, original_view
from megatron_opdv.methods.base import Method
from megatron_opdv.rollout.protocol import Response
from megatron_opdv.scoring.answers import same_answer, solves
from megatron_opdv.scoring.text import normalize
from megatron_opdv.storage import Record
from megatron_opdv.training.batches.validation import Answerer, ViewOf
from megatron_opdv.training.planning.data import TrainingData

PROBE_ROWS = 32
_MIN_ROWS = 8  # with fewer, no fall could be told from chance
_MIN_STEPS = 3

# From rows' indices, and the view of each, to the greedy responses of those that have one.
type Answer = Callable[[Sequence[int], ViewOf], dict[int, Response]]


def is_due(settings: Settings, step: int) -> bool:
    """Return whether the probe, a few training rows that show if the student gets worse, runs after `step`.

    A short run is probed about ten times. A long one is probed once for every 20 * PROBE_ROWS training
    prompts, so that it answers one row for every 20 that train. To bound the cost, the interval is at least
    two steps. The last step is always probed.
    """
    short_run_interval = math.ceil(settings.train_iters / 10)
    long_run_interval = math.ceil(20 * PROBE_ROWS / settings.global_batch_size)
    interval = max(2, min(short_run_interval, long_run_interval))
    return step % interval == 0 or step == settings.train_iters


def probe_rows(data: TrainingData, train_iters: int) -> list[int]:
    """Choose the rows that are answered at intervals (the probe): the run's first. Return their indices.

    There are none if the run replays rollouts, or is too small to probe.
    """
    if data.replay or train_iters < _MIN_STEPS:
        return []
    in_order = []
    # PROBE_ROWS steps are enough even if each has only one row.
    for step in range(1, min(train_iters, PROBE_ROWS) + 1):
        in_order += [row for _, row in data.schedule.rows(step)]
    distinct = list(dict.fromkeys(in_order))
    if len(distinct) < _MIN_ROWS:
        return []
    return sorted(distinct[:PROBE_ROWS])


def first_probe(
    data: TrainingData, method: Method, answerer: Answerer, indices: Sequence[int]
) -> list[Record]:
    """Have the starting model answer the training rows at `indices`, and return a scored record for each.

    A row with no answer first gets a `reference` to compare later responses with: what this model says
    when it is shown the teacher's input, such as the zoomed crop.
    """
    rows = data.schedule.checked.rows
    unanswered = [index for index in indices if not rows[index].answers]
    responses = answerer.training_references(unanswered, partial(_teacher_view, data, method))
    references: dict[int, str | None] = dict.fromkeys(indices)
    for index, response in responses.items():
        if not response.truncated:
            references[index] = data.prompts.decode(response.token_ids)
    return probe(data, answerer.training_rows, references)


def probe(data: TrainingData, answer: Answer, references: dict[int, str | None]) -> list[Record]:
    """Have the student answer a few training rows (the probe), and return a scored record for each.

    A row with an answer is scored as `correct`. Any other is scored as `sound` (the response ends, and is
    not given to too many images) and as `agrees` (it matches the row's reference).

    Args:
        references: For each row index of the probe, the teacher's answer, or None if there is none.
    """
    checked = data.schedule.checked
    usable = [index for index in references if index in checked.lengths]
    responses = answer(usable, original_view)
    texts = {index: data.prompts.decode(response.token_ids) for index, response in responses.items()}

    text_counts = Counter(normalize(text) for text in texts.values())
    reference_counts = Counter(normalize(text) for text in references.values() if text)
    # A response is suspect if it is given over twice as often as the commonest reference.
    max_repeats = 2 * max(reference_counts.values(), default=1) + 1
    references_vary = len(reference_counts) > 1  # one answer to every image is nothing to agree with

    records = []
    for index, text in texts.items():
        row = checked.rows[index]
        reference = references[index]
        record: Record = {"row": index, "text": text, "reference": reference}
        if row.answers:
            record["correct"] = solves(text, row)
        else:
            is_complete = bool(text.strip()) and not responses[index].truncated
            record["sound"] = is_complete and text_counts[normalize(text)] <= max_repeats
            if reference and references_vary:
                record["agrees"] = same_answer(text, reference, row.problem)
        records.append(record)
    return records


def _teacher_view(data: TrainingData, method: Method, sample: Sample) -> View | None:
    """Return the teacher's first view of a row.

    It is None if that is the student's own view, or longer than the prompts that memory was planned for.
    """
    views = method.teacher_views(sample, 1)  # as at step 1
    if not views:
        return None
    view = views[0].with_context(sample.row.context)
    longest = data.longest_prompt
    if not method.settings.servers:  # the in-process engine's memory is planned for sharp prompts too
        longest = max(longest, data.longest_sharp_prompt)
    is_too_long = data.prompts.length(view) > longest
    if is_too_long or view == original_view(sample):
        return None
    return view
