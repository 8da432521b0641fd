"""`megatron_opdv.tune`, which `opdv tune` also runs.

The "recipe" is the set of trainer flags that a tuning starts from. The "choices" are those flags after they
are fitted to the rows and the machine, with the teacher's view. `given` is the user's own flags, which win
over both.
"""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_opdv.api.exporting import export
from megatron_opdv.api.training import console_logging, run_training
from megatron_opdv.config.flags import build_options, flags_of
from megatron_opdv.config.parser import merge_flags, parse_keywords, read_config_file, with_config_files
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.gpu import has_fast_bf16
from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.storage import Record, write_whole
from megatron_opdv.tuning.options import TuneOptions

if TYPE_CHECKING:
    from megatron_opdv.tuning.choices import Choices
    from megatron_opdv.tuning.recipe import Flags

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    """What a call of `tune` left.

    Attributes:
        folder: The run folder.
        model: The exported model. None if a signal or an --exit- flag stopped the run, or after a dry run.
        figures: The content of result.json; empty if there is no model.
    """

    folder: Path
    model: Path | None = None
    figures: Record = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        """Whether the run has ended, and its model is exported."""
        return self.model is not None


def tune(source: str | os.PathLike[str], output: str | os.PathLike[str], **flags: Any) -> TuneResult:
    """Go from images or rows to an exported model, as `opdv tune` does. The same call resumes.

    Args:
        source: A folder with train.jsonl and test.jsonl, a file of rows, or what `opdv data make` takes.
        output: The run folder. It gets hf/, result.json and before_after.html.
        **flags: The command's flags with underscores, such as `prompt`, and any of the trainer's.

    Raises:
        UserError: A flag, a file or a row is wrong, or the run ended clearly worse than it began.
        RunError: No teacher has anything to teach, or the run could not go on.
    """
    own_flags = {name: flags.pop(name) for name in flags_of(TuneOptions) if name in flags}
    options = build_options(TuneOptions, {"source": source, "output": output, **own_flags})
    quiet_megatron()
    return run_tuning(options, parse_keywords(flags))


def run_tuning(options: TuneOptions, trainer_flags: Flags) -> TuneResult:
    """Make the rows, choose the settings, train, and export.

    Args:
        trainer_flags: The user's, parsed. They and their --config files win over all that is chosen.
    """
    given = with_config_files(trainer_flags)
    _check_request(options, given)
    with console_logging():
        settings, choices = _prepare(options, given)
        run_training(settings)
        if settings.dry_run or not (settings.save / "finished").exists():
            return TuneResult(settings.save)
        return _finish(settings, choices)


def _check_request(options: TuneOptions, given: Flags) -> None:
    """Raise UserError for a bad source, for --data-path or --save, or if torchrun started several ranks."""
    from megatron_opdv.tuning.rows import check_source

    check_source(options)
    if "data_path" in given:
        raise UserError("--data-path has no effect, as SOURCE gives the rows; remove it.")
    if "save" in given:
        raise UserError("--save has no effect, as --output is the run folder; remove it.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "opdv tune runs in one process. For several GPUs, start pretrain_opdv.py with torchrun."
        )


def _prepare(options: TuneOptions, given: Flags) -> tuple[Settings, Choices]:
    """Return the run's settings and the choices in them, which are made now or were stored.

    It first makes the rows, if the source has none. A --recipe file is taken as it is. A run that has taken a
    step keeps its choices. Otherwise they are made, and stored unless this is a dry run.
    """
    from megatron_opdv.run.start import lock
    from megatron_opdv.tuning.choices import Choices, choices_of_begun_run, choose, has_begun
    from megatron_opdv.tuning.recipe import starting_flags
    from megatron_opdv.tuning.rows import data_flags

    run = options.output
    recipe = read_config_file(options.recipe) if options.recipe else starting_flags(given)
    precision = {"bf16": has_fast_bf16()}  # never stored, as another machine may resume the run
    # Any mistake in the flags shows now, before rows are made.
    stand_in_rows = {"save": run, "data_path": ["rows"], "valid_data_path": ["rows"]}
    Settings(**merge_flags(precision, recipe, stand_in_rows, given))

    with lock(run):
        rows = data_flags(options, merge_flags(recipe, given))
        # `merge_flags` drops switches that are False. `| given` puts them back, to turn off the recipe's.
        fixed = {"save": run} | merge_flags(rows, given) | given
        if options.recipe:
            choices = Choices(recipe)
        elif has_begun(run):
            choices = choices_of_begun_run(run, recipe, given)
        else:
            choices = choose(recipe, precision | fixed)
            if not given.get("dry_run"):
                choices.write(run)
    return Settings(**merge_flags(precision, choices.flags, fixed)), choices


def _finish(settings: Settings, choices: Choices) -> TuneResult:
    """Write the result and its page, export the model, and say what it is worth.

    Raises RunError if no held-out row was scored both before and after training.
    """
    from megatron_opdv.evaluation.before_after import compare_run, open_held_out
    from megatron_opdv.report import before_after
    from megatron_opdv.run.start import lock
    from megatron_opdv.tuning import result
    from megatron_opdv.tuning.export_folder import refresh_export

    run = settings.save
    with lock(run):
        scores = compare_run(run)
        if not scores.scores:
            raise RunError(f"no held-out row of {run} was answered both before and after training.")
        figures = result.result_record(scores) | result.visual_tokens(settings, scores)
        figures |= result.teacher_record(settings, choices.teachers)
        write_whole(run / result.FILE, json.dumps(figures, indent=1) + "\n")
        notes = result.notes(settings, figures, choices.teachers)
        before_after.write_before_after(scores, open_held_out(settings), run / before_after.FILE, notes)
        for line in [*result.score_sentences(scores), *notes]:
            log.info("%s", line)
        model = refresh_export(run, export)
    log.info("The model is in %s. Look at %s, and at report.html beside it.", model, run / before_after.FILE)
    return TuneResult(run, model, figures)
