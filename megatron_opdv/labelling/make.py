"""`make_rows`: all that `opdv data make` does, as one call.

A row is one training example: an image, a question and perhaps an answer. The source is the input:
annotations, "bare" images (which have none) or PDFs. Each question is about a region, which a red box marks
on the row's image. A "tally" is the count and the first case of one reason for a note or for leaving
something out.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.job import Job
from megatron_opdv.labelling.options import DEFAULT_REGIONS, MakeOptions
from megatron_opdv.labelling.output import TEST, TRAIN, finished_counts
from megatron_opdv.labelling.questions import RED_BOX
from megatron_opdv.labelling.source import Source
from megatron_opdv.storage import Record


@dataclass(frozen=True)
class MadeRows:
    """What an output folder holds."""

    rows: dict[str, int]  # how many are in train.jsonl and in test.jsonl, by those names
    photos: dict[str, int]  # how many photos they come from, likewise
    has_answers: bool
    was_finished: bool  # whether an earlier call made the rows, so that this one wrote nothing
    left_out: list[str]  # a line for each reason, with its count and its first case
    notes: list[str]  # what the user should know about the rows


def make_rows(options: MakeOptions, on_note: Callable[[str], None] | None = None) -> MadeRows:
    """Turn annotations, bare images or PDF pages into rows in `options.output`.

    With the same options, a later call resumes an unfinished folder, and leaves a finished one as it is.

    Args:
        options: The source, the output folder, and how to make the rows.
        on_note: Is called with each note on the source and the question, before the slow work starts.

    Raises:
        UserError: If the source cannot be read or gives no training row, if an option has no effect on it,
            or if the folder holds anything but these rows.
    """
    source = Source(options.source, options.images, options.ignore_labels)
    _refuse_idle_options(options, source)
    if on_note:
        for note in _opening_notes(options, source):
            on_note(note)

    hf_model = None if options.keep_labels and source.annotated else options.hf_model
    settings = _stored_settings(options, source, hf_model)
    with ExitStack() as stack:
        labeller = None
        if hf_model:
            # These load torch and transformers.
            from megatron_opdv.labelling.labeller import open_labeller
            from megatron_opdv.models.hub import find_model

            model = find_model(hf_model)
            settings["weights"] = None if options.servers else model.fingerprint
            opened = open_labeller(model, options.limits, options.servers, options.seed)
            labeller = stack.enter_context(opened)
        earlier_counts = finished_counts(options.output, settings)
        counts = earlier_counts or Job(source, options, labeller).run(settings)

    left_out = _tally_lines(counts["left_out"])
    if not counts["rows"][TRAIN]:
        raise UserError("\n  ".join([f"{options.source} gives no training row. Left out:", *left_out]))
    has_answers = source.annotated or bool(hf_model)
    return MadeRows(
        rows=counts["rows"],
        photos=counts["photos"],
        has_answers=has_answers,
        was_finished=bool(earlier_counts),
        left_out=left_out,
        notes=_closing_notes(counts, options.held_out, hf_model, has_answers),
    )


def _refuse_idle_options(options: MakeOptions, source: Source) -> None:
    """Refuse the options that have no effect on this kind of source."""
    if options.regions and source.annotated:
        raise UserError(f"--regions has no effect, as {options.source} has boxes of its own; remove it")
    if options.whole_images and source.annotated:
        raise UserError(
            f"--whole-images would drop the boxes of {options.source}; add --ignore-labels to do so"
        )
    if options.boxes_on and not source.annotated:
        raise UserError(f"--boxes-on has no effect, as {options.source} has no boxes; remove it")


def _opening_notes(options: MakeOptions, source: Source) -> list[str]:
    """Return the notes to show before the work starts: on how the source was read, and on --question."""
    notes = list(source.notes)
    if options.whole_images:
        return notes
    if options.no_red_box:
        if not source.annotated:
            notes.append("regions are proposed whatever --question asks, so a crop may not hold its answer")
        return notes

    problem = options.problem
    # Only an English question can be searched for the words.
    if problem and problem.isascii() and not RED_BOX.search(problem):
        notes.append("--question does not name the red box, so it may fit several places in a photo")
    return notes


def _stored_settings(options: MakeOptions, source: Source, hf_model: str | None) -> Record:
    """Return the settings that make.json records, and a resume must match. Messages show the keys."""
    return {
        "--question": options.question,
        "--no-red-box": options.no_red_box,
        "--held-out": options.held_out,
        # 0 stands for --whole-images.
        "--regions": 0 if options.whole_images else options.regions or DEFAULT_REGIONS,
        "--seed": options.seed,
        "--boxes-on": options.boxes_on,
        "--hf-model": hf_model,
        "--max-pixels": options.limits.max_pixels,
        "--min-pixels": options.limits.min_pixels,
        "--no-image-splitting": not options.limits.splitting,
        # These two are hashes. Their keys complete the message "holds rows made with other ...".
        "images or boxes": source.fingerprint,
        "splits": source.split_fingerprint,
    }


def _tally_lines(tallies: Record) -> list[str]:
    """Write each reason's tally as a line: "3 images with no box (first: a.png)"."""
    return [f"{tally['count']:,} {reason} (first: {tally['first']})" for reason, tally in tallies.items()]


def _closing_notes(counts: Record, held_out: float, hf_model: str | None, has_answers: bool) -> list[str]:
    """Return the notes to show at the end: on the photos, on the answers' origin, and on the split.

    `counts` is what make.json stores under that name, and `held_out` is the value of --held-out.
    """
    notes = _tally_lines(counts["notes"])
    if hf_model:
        notes.append(f"the rows are model-labelled, by {hf_model}; an answer can be consistent and wrong")
    if not has_answers:
        notes.append("the rows have no answers. Training needs none, and scores them by agreement")
    # Only a make.json of an earlier release has `advice`: its note on the split, as text.
    last_note = counts.get("advice") or _split_note(counts, held_out)
    if last_note:
        notes.append(last_note)
    return notes


def _split_note(counts: Record, held_out: float) -> str | None:
    """Return a note if --held-out or the source's own split was not followed, and else None."""
    if counts["held_out_splits"]:
        splits = " and ".join(counts["held_out_splits"])
        return f"the source's own split is kept in place of --held-out: {TEST} holds its {splits} photos"
    if held_out and not counts["rows"][TEST]:
        return "nothing is held out, as all the rows come from one photo"
    if set(counts["source_splits"]) - {"train"}:
        why = "it leaves nothing to train on" if held_out else "--held-out is 0"
        return f"the source's own split is not kept, as {why}"
    return None
