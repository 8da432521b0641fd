"""Made-up rows and rollouts that both the trainer and the plain implementation can train on.

The plain implementation is `PlainTrainer`, the same method in transformers alone. A row's `problem` is its
question. Its positive and negative crops are the two sets of images that the teacher is shown.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from megatron_opdv.storage import Record, write_records

type Steps = list[dict[int, list[list[int]]]]  # for each step, each row's responses as token ids
type ImageSize = tuple[int, int]  # width and height in pixels


@dataclass(frozen=True)
class Case:
    """The inputs of a short training run whose responses are fixed in advance."""

    model: Path  # a Hugging Face folder
    data: Path  # the rows, as JSON lines
    rollouts: Path  # the responses, in the form that --replay-rollouts reads
    steps: Steps  # the same responses, in the form that `PlainTrainer.step` takes

    def flags(self, run: Path) -> list[str]:
        """Return the trainer's flags that train on this case and save to the folder `run`."""
        return [
            f"--hf-model={self.model}",
            f"--data-path={self.data}",
            f"--replay-rollouts={self.rollouts}",
            f"--save={run}",
        ]


def write_case(
    folder: Path, model: Path, rows: list[tuple[str, list[ImageSize], list[ImageSize]]], steps: Steps
) -> Case:
    """Write rows with random images, and their responses, into `folder`.

    Args:
        folder: Is made if it does not exist.
        model: The Hugging Face folder that the case trains.
        rows: For each row its text, the sizes of its images, and the sizes of its crops. A row gets
            positive and negative crops of those sizes, and the answer "7".
        steps: The responses to train on.
    """
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    records = []
    for index, (problem, image_sizes, crop_sizes) in enumerate(rows):
        record: Record = {"problem": problem, "answer": "7"}
        sizes_by_field = {"images": image_sizes, "teacher_images": crop_sizes, "negative_images": crop_sizes}
        for field, sizes in sizes_by_field.items():
            record[field] = []
            for number, size in enumerate(sizes):
                name = f"{index}_{field}_{number}.png"
                _random_image(size, generator).save(folder / name)
                record[field].append(name)
        records.append(record)

    case = Case(model, folder / "rows.jsonl", folder / "rollouts.jsonl", steps)
    write_records(case.data, records)
    write_records(case.rollouts, _rollout_records(steps))
    return case


def random_responses(lengths: list[int], seed: int) -> list[list[int]]:
    """Return one response of random token ids for each of `lengths`.

    The ids are those of the random models' byte tokens and padding token, so never an image placeholder.
    """
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 257, length).tolist() for length in lengths]  # 256 bytes and the padding


def _random_image(size: ImageSize, generator: np.random.Generator) -> Image.Image:
    """Return smooth blotches of colour: 5 x 5 random pixels, enlarged to `size`."""
    pixels = generator.integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def _rollout_records(steps: Steps) -> Iterator[Record]:
    """Yield one line of a --replay-rollouts file for each response."""
    for step, groups in enumerate(steps, start=1):
        for row, group in groups.items():
            for ids in group:
                yield {"step": step, "row": row, "response_ids": ids}
