"""The options of `opdv eval` and `opdv diagnose`. They check themselves, and each field is a flag.

A "run" is the folder of a training run, or one of its checkpoints, given as --hf-model. A benchmark's "copy"
is a local download of its files. The "embedded" engine generates in this process.
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_opdv.config.flags import Flag, field_values, flags_of, without_unset
from megatron_opdv.config.quantisation import check_four_bit_flags
from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.settings import Settings
from megatron_opdv.config.topics import ChatOptions, ImageLimits, split_shares
from megatron_opdv.data.collection.row_set import RowSet, open_set
from megatron_opdv.errors import OpdvError, RowError, UserError
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.benchmark_formats import BENCHMARKS, PAPER_BENCHMARKS, PROMPT_STYLES
from megatron_opdv.evaluation.questions import SkipRow

WEIGHTS = ("student", "teacher")  # the choices of --weights
# The flags for reading rows that `ModelOptions.setting` takes from a run where they are not given.
READING_FLAGS = ("box_format", "box_padding", "on_bad_row")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that both commands have: how rows are read, and how a model is asked.

    The fields from `box_format` on are the trainer's flags. If one is not set and --hf-model names a run, the
    run's own value applies. So read them through the methods, which look that up.
    """

    weights: str | None = None  # of a run, one of WEIGHTS; by default the student's
    max_response_length: int = 1024
    box_format: str | None = None
    box_padding: float | None = None
    on_bad_row: str | None = None
    column: Sequence[str] | None = None
    max_pixels: int | None = None
    min_pixels: int | None = None
    no_image_splitting: bool = False
    system_prompt: str = ""
    enable_thinking: bool = False

    def __post_init__(self) -> None:
        """Raise UserError if an option that both commands have is wrong, or has no effect."""
        runs = self.runs  # refuses a run with no checkpoint now, before a benchmark is downloaded
        if self.weights:
            _require_choice("weights", self.weights, WEIGHTS)
            if not runs:
                raise UserError("--weights has no effect, as no --hf-model is a run folder")
        _require_count("max_response_length", self.max_response_length)
        reading_flags = {name: getattr(self, name) for name in READING_FLAGS}
        field_values(Settings, without_unset(reading_flags))  # raises what the trainer would

    @property
    def models(self) -> Sequence[str]:
        """Every value of --hf-model."""
        raise NotImplementedError

    @cached_property
    def runs(self) -> list[str]:
        """Those of `models` that are run folders or their checkpoints."""
        return [name for name in self.models if loading.is_run(name)]

    @cached_property
    def _first_run_settings(self) -> Mapping[str, Any]:
        """The training flags of the first run among the models, or none if no model is a run."""
        # All models answer the same rows, so those are read as the first run read its own.
        return loading.run_settings(self.runs[0]) if self.runs else {}

    def setting(self, name: str) -> Any:
        """Return the trainer's flag `name` as given; else as the first run was trained; else its default."""
        value = getattr(self, name)
        if value is None:
            value = self._first_run_settings.get(name)
        if value is None:
            value = flags_of(Settings)[name].default
        return value

    @property
    def skip(self) -> SkipRow | None:
        """What reports a bad row under --on-bad-row skip. None means that the first bad row is an error."""
        return _report_skipped_row if self.setting("on_bad_row") == "skip" else None

    def prompt_options(self, name: str) -> tuple[ImageLimits, ChatOptions]:
        """Return the image limits and chat options with which the model `name` is asked.

        Options that the user did not give come from the model's run. A model that is no run takes those of
        the first run that it is compared with, so that both get the same prompts.
        """
        if self.runs and name not in self.runs:
            name = self.runs[0]
        limits = loading.image_limits_for(name, ImageLimits.of(vars(self)))
        chat = loading.chat_options_for(name, ChatOptions.of(vars(self)))
        return limits, chat

    def open_rows(self, paths: Sequence[str | Path], splits: tuple[str, ...]) -> RowSet:
        """Open data files. Without --column, the run's own applies to files that have those columns.

        Args:
            paths: Files, folders or patterns, as in training.
            splits: The names of the splits to take, where a source has several.
        """
        box_format = self.setting("box_format")
        box_padding = self.setting("box_padding")
        run_columns = self._first_run_settings.get("column")
        if run_columns and not self.column:
            with suppress(OpdvError):  # a fault other than a missing column is raised again below
                return open_set(paths, box_format, run_columns, box_padding, splits=splits)
        return open_set(paths, box_format, self.column, box_padding, splits=splits)


@dataclass(frozen=True, kw_only=True)
class EvalOptions(ModelOptions):
    """The options of `opdv eval`."""

    hf_model: Sequence[str]  # each model is compared with the first
    benchmark: Sequence[str] = ()  # each is NAME or NAME=COPY
    data_path: Sequence[Path] = ()
    split: str | None = None  # score only the rows that training holds out with this --split
    output: Path = Path("runs/eval")
    limit: int | None = None  # questions of each set
    prompts: str = "authors"  # one of PROMPT_STYLES
    judge_url: str | None = None
    judge_model: str | None = None
    servers: ServerOptions | None = None  # without them, the embedded engine answers
    load_in_4bit: bool = False  # hold each model's blocks in 4 bits, and leave a run's adapters unmerged

    def __post_init__(self) -> None:
        """Raise UserError if an option of `opdv eval` is wrong, or does not fit the others."""
        if bool(self.judge_url) != bool(self.judge_model):
            raise UserError("--judge-url and --judge-model go together")
        super().__post_init__()
        if self.split is not None:
            _, held_out_share, _ = split_shares(self.split)
            if not self.data_path or not held_out_share:
                raise UserError("--split needs --data-path, and a held-out share above 0")
        if len(set(self.hf_model)) < len(self.hf_model):
            raise UserError("--hf-model names a model twice")
        if self.limit is not None:
            _require_count("limit", self.limit)
        _require_choice("prompts", self.prompts, PROMPT_STYLES)
        _parse_benchmarks(self.benchmark)
        if self.load_in_4bit:
            check_four_bit_flags(["rollout_url"] if self.servers else [])

    @property
    def models(self) -> Sequence[str]:
        """Every value of --hf-model."""
        return self.hf_model

    @property
    def benchmarks(self) -> dict[str, Path | None]:
        """The benchmarks to score, each with its downloaded copy. With no set named, they are the paper's."""
        if not self.benchmark and not self.data_path:
            return dict.fromkeys(PAPER_BENCHMARKS)
        return _parse_benchmarks(self.benchmark)


@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions(ModelOptions):
    """The options of `opdv diagnose`."""

    hf_model: str
    data_path: Sequence[str]
    output: Path = Path("runs/diagnosis")
    limit: int = 64  # rows, chosen at random
    rollouts_per_prompt: int = 8
    layers: Sequence[int] | None = None  # whose attention is measured; by default all with softmax attention
    bins: int = 5  # intervals of the margin
    seed: int = 1234
    # These three are the trainer's flags: read them through `setting`.
    positive_view: str | None = None
    negative_view: str | None = None
    teacher_max_pixels: int | None = None

    def __post_init__(self) -> None:
        """Raise UserError if a shared option is wrong, or a count is not a whole number above 0."""
        super().__post_init__()
        for name in ("limit", "rollouts_per_prompt", "bins"):
            _require_count(name, getattr(self, name))

    @property
    def models(self) -> Sequence[str]:
        """The one value of --hf-model."""
        return [self.hf_model]


def _parse_benchmarks(entries: Sequence[str]) -> dict[str, Path | None]:
    """Turn the values of --benchmark, NAME or NAME=COPY, into each name with its copy."""
    copies: dict[str, Path | None] = {}
    for entry in entries:
        name, _, copy = entry.partition("=")
        if name not in BENCHMARKS:
            raise UserError(
                f"--benchmark {name} is unknown. Choose from {', '.join(BENCHMARKS)}, or use --data-path."
            )
        if name in copies:
            raise UserError(f"--benchmark names {name} twice")
        copies[name] = Path(copy).expanduser() if copy else None
    return copies


def _require_count(name: str, value: Any) -> None:
    """Raise a UserError unless the value of the flag `name` is a whole number above 0."""
    Flag(name=name, annotation="int").validate(value)


def _require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Raise a UserError unless the value of the flag `name` is one of `choices`."""
    Flag(name=name, choices=choices).validate(value)


def _report_skipped_row(error: RowError) -> None:
    print(f"skipped: {error}", file=sys.stderr)
