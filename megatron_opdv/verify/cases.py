"""Made-up rows and rollouts that both the trainer and the plain implementation can train on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from megatron_opdv.storage import write_records

type Steps = list[dict[int, list[list[int]]]]  # step -> row -> responses
type ImageSize = tuple[int, int]


@dataclass(frozen=True)
class Case:
    model: Path
    data: Path
    rollouts: Path
    steps: Steps

    def flags(self, run: Path) -> list[str]:
        inputs = f"--hf-model={self.model}", f"--data-path={self.data}", f"--replay-rollouts={self.rollouts}"
        return [*inputs, f"--save={run}"]


def write_case(
    folder: Path, model: Path, rows: list[tuple[str, list[ImageSize], list[ImageSize]]], steps: Steps
) -> Case:
    """Each row is its text, the sizes of its images, and those of its crops."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, records = np.random.default_rng(0), []
    for index, (problem, sizes, crops) in enumerate(rows):
        row: dict[str, object] = {"problem": problem, "answer": "7"}
        for key, each in ("images", sizes), ("teacher_images", crops), ("negative_images", crops):
            row[key] = names = [f"{index}_{key}_{number}.png" for number in range(len(each))]
            for name, size in zip(names, each, strict=True):
                blotches = Image.fromarray(generator.integers(0, 256, (5, 5, 3), dtype=np.uint8))
                blotches.resize(size, Image.Resampling.BICUBIC).save(folder / name)
        records.append(row)
    rollouts = (
        {"step": step, "row": index, "response_ids": ids}
        for step, groups in enumerate(steps, start=1)
        for index, group in groups.items()
        for ids in group
    )
    write_records(folder / "rows.jsonl", records)
    write_records(folder / "rollouts.jsonl", rollouts)
    return Case(model, folder / "rows.jsonl", folder / "rollouts.jsonl", steps)


def random_responses(lengths: list[int], seed: int) -> list[list[int]]:
    """Ids of the random models' byte tokens and their padding token, so never an image placeholder."""
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 257, length).tolist() for length in lengths]
