"""What a tuning achieved: its result.json, and the same in sentences.

"Before" is the starting model and "after" the trained one, on the held-out rows. Rows with answers are scored
by accuracy. The others are scored by "agreement" with what the starting model said when shown more detail. A
"teacher" is a value of --positive-view. "Fields" are those of answers that are JSON objects.
"""

from contextlib import suppress
from pathlib import Path
from statistics import fmean

from megatron_opdv.config.settings import Settings
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.boxes import usable_size
from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.images import image_size
from megatron_opdv.data.types import Row
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.before_after import BeforeAfter, Score, open_held_out
from megatron_opdv.labelling.output import has_model_labels
from megatron_opdv.methods.base import METHODS
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.run.reader import read_config
from megatron_opdv.storage import Record
from megatron_opdv.tuning.verdict import describe

FILE = "result.json"

_ROWS_COUNTED = 100  # for the mean of the visual tokens
_SUPERVISED_ADVICE = (
    "The training rows have answers, which this method does not use. Supervised training would: "
    "pass --method sft, with another --output."
)


def result_record(scores: BeforeAfter) -> Record:
    """Return the scores as result.json holds them. A measure that no row has is null."""
    accuracy = scores.accuracy
    agreement = scores.agreement
    fields = accuracy.fields if accuracy else {}
    return {
        "accuracy_before": accuracy.before if accuracy else None,
        "accuracy_after": accuracy.after if accuracy else None,
        "rows": sum(len(score.pairs) for score in scores.scores),
        "gained_by_format": scores.gained_by_format,
        "gain_interval": _interval(accuracy),
        "field_accuracies": {name: list(shares) for name, shares in fields.items()},
        "agreement_before": agreement.before if agreement else None,
        "agreement_after": agreement.after if agreement else None,
        "agreement_rows": len(agreement.pairs) if agreement else 0,
        "agreement_gain_interval": _interval(agreement),
    }


def visual_tokens(settings: Settings, scores: BeforeAfter) -> Record:
    """Return the mean tokens of a held-out row's images: as scored, and under the model's own pixel limits.

    The model is scored under the run's limits both before and after, so those two are equal.
    """
    held_out = open_held_out(settings)
    indices = [record["row"] for score in scores.scores for record, _ in score.pairs]
    rows = [held_out[index] for index in indices[:_ROWS_COUNTED]]
    run_limits = ImageLimits.of(read_config(settings.save)["settings"])  # the planner may have lowered them
    as_scored = _mean_visual_tokens(settings, run_limits, rows)
    return {
        "visual_tokens_before": as_scored,
        "visual_tokens_after": as_scored,
        "visual_tokens_unlimited": _mean_visual_tokens(settings, ImageLimits(), rows),
    }


def teacher_record(settings: Settings, tried: list[Record]) -> Record:
    """Return the teacher's view and, if it was among those `tried`, its mean visual tokens."""
    view = settings.positive_view if "positive_view" in METHODS[settings.method].uses else None
    tokens = {teacher["view"]: teacher["visual_tokens"] for teacher in tried}
    return {"teacher": view, "visual_tokens_teacher": tokens.get(view)}


def score_sentences(scores: BeforeAfter) -> list[str]:
    """Return what to tell the user of each score."""
    lines = []
    if scores.accuracy:
        change = scores.accuracy.change
        lines.append(
            f"{scores.accuracy} {change.gained} rows became right, {scores.gained_by_format} of them by "
            f"answer format alone, and {change.lost} became wrong."
        )
    if scores.agreement:
        lines.append(f"{scores.agreement} These rows have no answers, so the two can agree and be wrong.")
    return lines


def notes(settings: Settings, result: Record, tried: list[Record]) -> list[str]:
    """Return what to tell the user of the fields, the visual tokens, the teacher and the answers.

    Args:
        result: The content of result.json.
        tried: The figures of each teacher that was tried.
    """
    tokens = f"Visual tokens a row: {result['visual_tokens_after']}, before and after."
    if result["visual_tokens_teacher"]:
        tokens += f" The teacher's view takes {result['visual_tokens_teacher']}."
    if result["visual_tokens_unlimited"] != result["visual_tokens_after"]:
        tokens += f" Under its own limits, the starting model takes {result['visual_tokens_unlimited']}."
    lines = []
    for name, (before, after) in result["field_accuracies"].items():
        lines.append(f"The field {name!r} is right in {before:.0%} before, and in {after:.0%} after.")
    lines.append(tokens)

    for teacher in tried:
        if teacher["view"] == result["teacher"]:
            lines.append(f"The teacher was {describe(teacher)}")
    if has_model_labels(Path(settings.data_path[0]).parent):
        lines.append("A model wrote these rows' answers, so a response that counts as right may be wrong.")
    elif _has_unused_answers(settings):
        lines.append(_SUPERVISED_ADVICE)
    return lines


def _has_unused_answers(settings: Settings) -> bool:
    """Whether the first training rows have answers, which the method does not use."""
    if METHODS[settings.method].needs_answer:
        return False
    rows = open_set(settings.data_path, settings.box_format, settings.column)
    for index in range(min(len(rows), _ROWS_COUNTED)):
        with suppress(UserError):
            if rows[index].answers:
                return True
    return False


def _interval(score: Score | None) -> list[float] | None:
    """Return the 95% interval of a score's gain from before to after, or None if there is no such score."""
    if not score:
        return None
    return [score.change.low, score.change.high]


def _mean_visual_tokens(settings: Settings, limits: ImageLimits, rows: list[Row]) -> int:
    """Return the mean tokens that a row's images take under `limits`, or 0 if no row can be read."""
    prompts = load_prompt_builder(find_model(settings.hf_model).folder, limits, settings.chat)
    counts = []
    for row in rows:
        with suppress(UserError):  # the file has changed since it was scored
            sizes = [usable_size(image_size(source)) for source in row.images]
            shape = prompts.shape(row.view(), sizes)
            counts.append(prompts.scaled_length(shape) - shape.text_tokens)
    return round(fmean(counts)) if counts else 0
