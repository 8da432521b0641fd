"""All that `opdv tune` chooses for a run. It is stored in tune.json, so that the same command resumes.

The "recipe" is the default set of trainer flags, and `given` is the user's. Choosing a "teacher" means
choosing --positive-view: what the same model is shown in order to teach. The "trial" has the starting model
answer a sample of the training rows, to decide that and the response length.
"""

import hashlib
import json
import logging
import shlex
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

from megatron_opdv.config.flags import dashed
from megatron_opdv.config.json_template import Template, blank_answer, parse_template
from megatron_opdv.config.parser import merge_flags
from megatron_opdv.config.settings import Settings
from megatron_opdv.gpu import has_gpu
from megatron_opdv.methods.base import METHODS
from megatron_opdv.methods.json_kd import JsonKd
from megatron_opdv.methods.seq_kd import SeqKd
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.models.hub import find_model
from megatron_opdv.storage import TUNING, Record
from megatron_opdv.training.planning.data import TrainingData, open_data
from megatron_opdv.tuning.encoder import encoder_flags
from megatron_opdv.tuning.json_answers import find_template, keeps_to
from megatron_opdv.tuning.lengths import limit_for_answers, limit_for_replies, limit_for_template
from megatron_opdv.tuning.machine import flags_that_fit, weights_fit
from megatron_opdv.tuning.recipe import JSON_METHOD, Flags, steps_for
from megatron_opdv.tuning.teachers import Choice, NothingToTeach, candidate_views, choose_teacher
from megatron_opdv.tuning.trial import Trial

log = logging.getLogger(__name__)

FILE = "tune.json"

# With one of these, the model that a trial would load is not the teacher, or may not fit the GPU.
_FLAGS_WITHOUT_TRIAL = ("teacher_hf_model", "load", "lora_init", "replay_rollouts", "load_in_4bit", "dry_run")
# With one of these, the user has chosen a method, or a part of the recipe's that json-kd does not have.
_FLAGS_AGAINST_TEMPLATE = {"method", "replay_rollouts"} | (SeqKd.uses - JsonKd.uses)


@dataclass(frozen=True)
class Choices:
    """The content of tune.json.

    Attributes:
        flags: The recipe with all that was chosen. The user's own flags win over them.
        teachers: The figures of each teacher that was tried; see `Tried.as_record`.
        request: A hash of the flags and the rows that they were chosen for.
    """

    flags: Flags
    teachers: list[Record] = field(default_factory=list)
    request: str = ""

    @staticmethod
    def read(run: Path) -> "Choices | None":
        """Return the choices that a run folder has stored, if any."""
        if not (run / FILE).exists():
            return None
        record = TUNING.read(run / FILE)
        return Choices(record["flags"], record["teachers"], record["request"])

    def write(self, run: Path) -> None:
        """Store the choices in the run folder."""
        TUNING.write(run / FILE, asdict(self))


def has_begun(run: Path) -> bool:
    """Whether the run in this folder has taken a step, so that its choices must stay."""
    metrics = run / "metrics.jsonl"
    return metrics.exists() and metrics.stat().st_size > 0


def choices_of_begun_run(run: Path, recipe: Flags, given: Flags) -> Choices:
    """Return the choices of a run that has begun. One that has stored none goes on as it began.

    A run with no tune.json gets `recipe`, with the warm-up, momentum, --positive-view and encoder flags of
    its stored settings. If `given` names another method, the bare recipe is returned.
    """
    settings = read_run_config(run).get("settings", {})
    method = settings.get("method")
    if given.get("method", method) != method:
        return Choices(recipe)  # the trainer will say that this is another run
    stored = Choices.read(run)
    if stored:
        return stored
    names = ["lr_warmup_iters", "adam_beta1"]
    if method in METHODS and "positive_view" in METHODS[method].uses:
        names.append("positive_view")
    if settings.get("vision_encoder") == "trained":
        names += ["vision_encoder", "encoder_lr_scale"]
    return Choices(recipe | {name: settings[name] for name in names if name in settings})


def choose(recipe: Flags, given: Flags) -> Choices:
    """Fit the recipe to the rows and the machine, and choose the teacher. An earlier, equal call is reused.

    It chooses, in order, the number of steps, any JSON template, the response length, the teacher's view,
    whether the encoder trains, and the flags that fit the GPU's memory. The caller stores the result.

    Args:
        recipe: The flags to start from.
        given: The flags that stay as they are: the user's, the rows, the folder and the precision.

    Raises:
        NothingToTeach: If the trial shows clearly that no view would teach the student anything.
    """
    flags = merge_flags(recipe, given)
    settings = Settings(**flags)
    model = find_model(settings.hf_model)
    _, data, split = open_data(settings, model, None, None)

    rows = data.schedule.checked.rows
    described = json.dumps([flags, rows.fingerprint], sort_keys=True, default=str)
    request = hashlib.sha256(described.encode()).hexdigest()
    stored = Choices.read(settings.save)
    if stored and stored.request == request:
        return stored

    chosen: Flags = {}
    if not {"train_iters", "epochs"} & given.keys():
        chosen["train_iters"] = steps_for(
            len(split.sides.training), settings.train_iters, settings.global_batch_size, has_gpu()
        )
    with closing(Trial(settings, model, data)) as trial:
        has_trial = bool(trial.rows) and not any(flags.get(name) for name in _FLAGS_WITHOUT_TRIAL)
        has_trial = has_trial and weights_fit(settings, model)  # or the run will need 4 bits
        template = _template_to_fill(trial, settings, data, given, has_trial)
        limit = settings.max_response_length
        if template:
            chosen |= {"method": JSON_METHOD, "json_template": blank_answer(template)}
            chosen["max_response_length"] = limit_for_template(template, trial.rows, data.prompts)
            has_trial = False  # the teacher's own responses say nothing of how it fills in a template
        elif "max_response_length" not in given:
            limit = _response_limit(trial, settings, data, has_trial)
            chosen["max_response_length"] = limit
        teachers: list[Record] = []
        if _takes_any_teacher(settings, given) and has_trial:
            chosen["positive_view"], teachers = _choose_teacher(trial, data, limit)
        elif _takes_any_teacher(settings, given):
            chosen["positive_view"] = candidate_views(data)[0]
    chosen |= encoder_flags(merge_flags(flags, chosen, given), given, model)
    chosen |= flags_that_fit(merge_flags(flags, chosen, given), given, model)

    _log_changes(flags, chosen, given)
    return Choices(merge_flags(recipe, chosen), teachers, request)


def _template_to_fill(
    trial: Trial, settings: Settings, data: TrainingData, given: Flags, has_trial: bool
) -> Template | None:
    """Return the JSON template that the teacher must fill in, or None if its own responses will do.

    That is the user's; or that of the rows, if the starting model does not keep to its keys. With no trial,
    it is assumed not to.
    """
    if settings.json_template:
        return parse_template(settings.json_template)
    if given.keys() & _FLAGS_AGAINST_TEMPLATE or data.prompts.thinks or not trial.rows:
        return None
    template = find_template(trial.rows, data)
    if template is None or not has_trial:
        return template
    limit = given.get("max_response_length") or limit_for_template(template, trial.rows, data.prompts)
    return None if keeps_to(template, trial.rows, limit, trial.ask_student) else template


def _choose_teacher(trial: Trial, data: TrainingData, limit: int) -> Choice:
    """Call `choose_teacher`. If it finds nothing to teach, add to its error how to train all the same."""
    try:
        return choose_teacher(trial, data, limit)
    except NothingToTeach as error:
        advice = "To train all the same, name a teacher with --positive-view."
        if any(row.answers for row in trial.rows):
            advice += " The rows have answers, which supervised training would use: pass --method sft."
        raise NothingToTeach(f"{error}\n{advice}") from None


def _response_limit(trial: Trial, settings: Settings, data: TrainingData, has_trial: bool) -> int:
    """Return the recipe's limit on a response's tokens, or the higher one that these rows need.

    It looks at the rows' answers. If the model may be loaded (`has_trial`) and the method samples responses,
    it also looks at the model's own replies.
    """
    limit = limit_for_answers(trial.rows, data.prompts, settings.max_response_length)
    if has_trial and METHODS[settings.method].samples:
        return limit_for_replies(trial.first_rows, limit, trial.ask_student)
    return limit


def _takes_any_teacher(settings: Settings, given: Flags) -> bool:
    """Whether the method has a positive view that neither it nor the user has settled."""
    uses_view = "positive_view" in METHODS[settings.method].uses
    return uses_view and settings.positive_view == "auto" and "positive_view" not in given


def _log_changes(flags: Flags, chosen: Flags, given: Flags) -> None:
    """Log those of the `chosen` flags that differ from `flags`, and that the user did not give."""
    words = []
    for name, value in chosen.items():
        if name not in given and flags.get(name) != value:
            words.append(dashed(name) if value is True else f"{dashed(name)} {shlex.quote(str(value))}")
    if words:
        log.info("Chosen for these rows and this machine: %s", " ".join(words))
