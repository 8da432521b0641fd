"""The flags of `opdv tune` that are not the trainer's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from megatron_opdv.config.flags import flag

# These say how to make rows, and mean nothing for a source that holds rows already.
MAKING_FLAGS = (
    "prompt",
    "question",
    "images",
    "held_out",
    "regions",
    "no_red_box",
    "boxes_on",
    "ignore_labels",
)


@dataclass(frozen=True)
class TuneOptions:
    """What to train on, where to write, and how to make rows."""

    source: Path = flag(
        help="a folder with train.jsonl and test.jsonl, a file of rows, or what `opdv data make` takes"
    )
    output: Path = flag(help="gets the run, hf/ and result.json; the same command resumes", metavar="DIR")
    prompt: str | None = flag(None, "the question to ask of every image", metavar="TEXT")
    question: str | None = flag(None, "the name that `opdv data make` has for --prompt", metavar="TEXT")
    images: Path | None = flag(None, "where the images are, if not beside the annotations", metavar="DIR")
    held_out: float | None = flag(
        None, "of the photos, to score on (default: 0.1)", maximum=1, metavar="SHARE"
    )
    regions: int | None = flag(None, "to propose on each bare image", metavar="N")
    no_red_box: bool = flag(False, "draw no red box around the annotations")
    boxes_on: str | None = flag(
        None,
        "for photos that EXIF turns: the view that the labelling tool showed",
        choices=("upright", "stored"),
    )
    ignore_labels: bool = flag(False, "read a folder as bare images, whatever else it holds")
    recipe: Path | None = flag(
        None, "a YAML file of trainer flags, in place of all that tune would choose", metavar="FILE"
    )
