"""How a model was asked in training, and so how to ask it now. Runs and exports keep this in one file.

The "image mark" is the `<image>` placeholder in a question, and `row.problem` is that question. A "red box"
is an outline drawn on an image, to show which region the question is about.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from megatron_opdv.config.flags import flags_of
from megatron_opdv.config.topics import DataSettings
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.data.images import load_image
from megatron_opdv.data.types import Row
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.labelling.marks import drawn_boxes
from megatron_opdv.migrations.run_folder import read_run_config
from megatron_opdv.run.stored_split import data_paths
from megatron_opdv.storage import USAGE, Record

FILE = "opdv_usage.json"

_ROWS_READ = 256
_IMAGES_SEARCHED = 8  # for a red box


@dataclass(frozen=True)
class Usage:
    """What a run's prompts had in common. The defaults describe a model of which nothing is known.

    Attributes:
        prompt: The commonest question of the rows that have one image and no earlier turns, with its image
            mark. None if there is no such row, or if the rows could not be read.
        prompt_is_shared: Whether every row that was read asks `prompt`.
        system_prompt: The system turn that goes with `prompt`; empty if there is none.
        enable_thinking: The run's --enable-thinking.
        max_response_length: The run's limit on a response's tokens.
        red_box: Whether most images had a red box drawn on them. None if that is not known.
    """

    prompt: str | None = None
    prompt_is_shared: bool = False
    system_prompt: str = ""
    enable_thinking: bool = False
    max_response_length: int = DataSettings.max_response_length
    red_box: bool | None = None

    @staticmethod
    def read(folder: Path) -> "Usage | None":
        """Return what a run folder or an export has stored, or None if it has no such file."""
        if not (folder / FILE).is_file():
            return None
        record = USAGE.read(folder / FILE)
        names = [field.name for field in fields(Usage)]
        return Usage(**{name: record[name] for name in names if name in record})

    def as_record(self) -> Record:
        """Return the content of the stored file."""
        return USAGE.stamp(asdict(self))


def usage_of_run(run: Path) -> Usage:
    """Return how the run in this folder asks its model: as stored, or else from its settings and rows."""
    return Usage.read(run) or _describe(run)


def store_usage(run: Path) -> None:
    """Store a run's usage in its folder, so that it is still known when the rows are gone."""
    USAGE.write(run / FILE, _describe(run).as_record())


def _describe(run: Path) -> Usage:
    """Work out a run's `Usage` from its stored settings and a sample of its training file's rows.

    The prompt is the commonest pair of system prompt and question, among rows with one image and no earlier
    turn but a system one. If the rows are gone, only what the settings say is known.
    """
    config = read_run_config(run)
    defaults = {name: flag.default for name, flag in flags_of(DataSettings).items()}
    settings = defaults | config.get("settings", {})
    rows = _some_rows(run, settings, config.get("identity", {}).get("data_path"))

    questions: Counter[tuple[str, str]] = Counter()
    for row in rows:
        roles = [turn.role for turn in row.context]
        if len(row.images) == 1 and roles in ([], ["system"]):
            system_prompt = row.context[0].text if roles else settings["system_prompt"]
            questions[system_prompt, row.problem] += 1
    system_prompt = settings["system_prompt"]
    prompt = None
    if questions:
        system_prompt, prompt = max(questions, key=lambda question: questions[question])
    return Usage(
        prompt=prompt,
        # There is one question, and every row counted towards it.
        prompt_is_shared=list(questions.values()) == [len(rows)],
        system_prompt=system_prompt,
        enable_thinking=settings["enable_thinking"],
        max_response_length=settings["max_response_length"],
        red_box=_have_red_box(rows),
    )


def _some_rows(run: Path, settings: Record, fingerprint: str | None) -> list[Row]:
    """Return evenly spaced rows of the run's --data-path; none if that is gone or has other content now."""
    paths = data_paths(run)
    if not paths:
        return []
    try:
        row_set: RowSet = open_set(paths, settings["box_format"], settings["column"])
    except UserError:
        return []
    if row_set.fingerprint != fingerprint:
        return []
    count = min(len(row_set), _ROWS_READ)
    rows = []
    for number in range(count):
        with suppress(RowError):
            rows.append(row_set[number * len(row_set) // count])
    return rows


def _have_red_box(rows: list[Row]) -> bool | None:
    """Return whether most of the first few images have a red box. None if no image can be read."""
    found = []
    for row in [row for row in rows if row.images][:_IMAGES_SEARCHED]:
        with suppress(RowError):
            found.append(bool(drawn_boxes(load_image(row.images[0]))))
    if not found:
        return None
    return 2 * sum(found) > len(found)
