"""The options of `opdv data make`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.errors import UserError
from megatron_opdv.labelling.boxes import STORED, UPRIGHT
from megatron_opdv.labelling.questions import DRAWN_BOX, problem_of

DEFAULT_REGIONS = 3


@dataclass(frozen=True, kw_only=True)
class MakeOptions:
    """What `make_rows` reads, asks and writes. Paths may be given as text, and may start with `~`.

    Attributes:
        source: A file or a folder of annotations, or of images and PDFs.
        output: The folder for the rows.
        images: Where the images are, if not beside the annotations.
        question: One question for every row. Without it, the model writes them or a default is asked.
        no_red_box: Whether to leave the red box out of the images. `question` must then say what to look for.
        whole_images: Whether each bare image is one row as it is, with no region. It needs `question`.
        held_out: The share of the photos for test.jsonl, where the source has no split of its own.
        boxes_on: For photos that EXIF turns, the view that the labelling tool showed: upright or stored.
        ignore_labels: Whether to read a folder as bare images, whatever else it holds.
        regions: How many to propose on each bare image. None stands for DEFAULT_REGIONS.
        hf_model: A hub name or a folder: the model that writes questions on each crop, and answers them.
        keep_labels: Whether to ask `hf_model` only if the source has no labels.
        seed: Of the split, the regions and the model's samples.
        limits: On the pixels that `hf_model` sees.
        servers: The vLLM servers that run `hf_model`. Without them it runs in this process.

    Raises:
        UserError: If a value is out of range, or has no effect beside the others.
    """

    source: Path
    output: Path
    images: Path | None = None
    question: str | None = None
    no_red_box: bool = False
    whole_images: bool = False
    held_out: float = 0.1
    boxes_on: str | None = None
    ignore_labels: bool = False
    regions: int | None = None
    hf_model: str | None = None
    keep_labels: bool = False
    seed: int = 1234
    limits: ImageLimits = field(default_factory=ImageLimits)
    servers: ServerOptions | None = None

    def __post_init__(self) -> None:
        """Normalise the paths and the model's name, and validate all options."""
        for name in ("source", "output", "images"):
            path = getattr(self, name)
            if path is not None:
                object.__setattr__(self, name, Path(path).expanduser())
        if self.hf_model:
            object.__setattr__(self, "hf_model", os.fspath(self.hf_model))
        self._validate()

    @property
    def problem(self) -> str | None:
        """`question` as a row's `problem`, with its image placeholder."""
        return None if self.question is None else problem_of(self.question)

    def _validate(self) -> None:
        """Raise UserError for an option that is out of range, or that does not fit the others."""
        if not 0 <= self.held_out < 1:
            raise UserError(
                f"--held-out must be a share from 0 to below 1, such as 0.1, not {self.held_out:g}"
            )
        if self.regions is not None and self.regions < 1:
            raise UserError(f"--regions must be a whole number above 0, not {self.regions}")
        if self.boxes_on not in (None, UPRIGHT, STORED):
            raise UserError(f"--boxes-on must be {UPRIGHT} or {STORED}, not {self.boxes_on!r}")
        has_model_options = self.servers or self.keep_labels or self.limits != ImageLimits()
        if has_model_options and not self.hf_model:
            raise UserError(
                "--rollout-url, --keep-labels and limits on pixels have no effect without --hf-model; name it"
            )
        if self.question is not None:
            problem_of(self.question)  # refuses an empty one, and stray placeholders
        if self.whole_images:
            self._check_whole_images()
        if self.no_red_box:
            self._require_question_without_box()
        if self.output.resolve() == self.source.resolve():
            raise UserError("--output is the source itself. Name a new folder, which may lie inside it.")

    def _check_whole_images(self) -> None:
        """For --whole-images, raise UserError if --question is missing, or an option has no effect."""
        if self.question is None:
            raise UserError('--whole-images needs a --question, such as "What is the total?"')
        if self.regions or self.hf_model:
            raise UserError("--regions and --hf-model have no effect with --whole-images; remove them")

    def _require_question_without_box(self) -> None:
        """For --no-red-box, raise UserError unless there is a --question that mentions no drawn box."""
        fix = 'Give a --question that says what to look for, such as "What is the total?", or keep the box.'
        if self.question is None:
            asking = (
                "the questions that --hf-model writes ask" if self.hf_model else "the default question asks"
            )
            raise UserError(f"--no-red-box draws no box, but {asking} what is inside the red box. {fix}")
        mention = DRAWN_BOX.search(self.question)
        if mention:
            raise UserError(f"--no-red-box draws no box, but --question speaks of one: {mention[0]!r}. {fix}")
