"""Made-up rows and rollouts that both the trainer and the plain implementation can train on."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

type Steps = list[dict[int, list[list[int]]]]  # step -> row -> responses
type ImageSize = tuple[int, int]


@dataclass(frozen=True)
class Case:
    model: Path
    data: Path
    rollouts: Path
    steps: Steps

    def flags(self, run: Path) -> list[str]:
        paths = {
            "hf-model": self.model,
            "data-path": self.data,
            "replay-rollouts": self.rollouts,
            "save": run,
        }
        return [f"--{name}={path}" for name, path in paths.items()]


def write_case(
    folder: Path, model: Path, rows: list[tuple[str, list[ImageSize], list[ImageSize]]], steps: Steps
) -> Case:
    """Each row is its text, the sizes of its images, and those of its crops."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, lines = np.random.default_rng(0), []
    for index, (problem, sizes, crops) in enumerate(rows):
        row: dict[str, object] = {"problem": problem, "answer": "7"}
        for key, each in ("images", sizes), ("teacher_images", crops), ("negative_images", crops):
            row[key] = names = [f"{index}_{key}_{number}.png" for number in range(len(each))]
            for name, size in zip(names, each, strict=True):
                blotches = Image.fromarray(generator.integers(0, 256, (5, 5, 3), dtype=np.uint8))
                blotches.resize(size, Image.Resampling.BICUBIC).save(folder / name)
        lines.append(json.dumps(row) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    with (folder / "rollouts.jsonl").open("w") as file:
        for step, groups in enumerate(steps, start=1):
            for index, group in groups.items():
                file.writelines(
                    json.dumps({"step": step, "row": index, "response_ids": ids}) + "\n" for ids in group
                )
    return Case(model, folder / "rows.jsonl", folder / "rollouts.jsonl", steps)


def random_responses(lengths: list[int], seed: int) -> list[list[int]]:
    """Ids of the random models' byte tokens and their padding token, so never an image placeholder."""
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 257, length).tolist() for length in lengths]
