"""The quickstart's task: read the one digit of several that has a red box around it."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from megatron_opdv.errors import UserError
from megatron_opdv.storage import json_line

QUESTION = "<image>What digit is inside the red box? Answer with the digit only."
ROWS = {"train": 48, "test": 100}  # of each split
DIGITS = 10  # in each image, each in its own cell of a grid
GRID = 4  # cells along each side
IMAGE_SIDE = 512  # pixels, as are the sizes below
FONT_SIZE = 48
BOX_SIDE = 72  # of the red box
MARGIN = 10  # between the red box and the row's `bbox`


def write_demo(folder: Path, seed: int = 0) -> None:
    """Write train.jsonl, test.jsonl and their images in `folder`. The same seed gives the same files.

    Raises:
        UserError: If one of the files exists and holds other rows.
    """
    font = ImageFont.load_default(FONT_SIZE)
    for split, count in ROWS.items():
        lines = []
        images = {}
        for index in range(count):
            name = f"images/{split}_{index:03d}.png"
            rng = random.Random(f"{seed}/{split}/{index}")
            image, box, digit = _draw_example(rng, font)
            images[name] = image
            lines.append(json_line({"images": [name], "problem": QUESTION, "bbox": box, "answer": digit}))

        path = folder / f"{split}.jsonl"
        content = "".join(lines)
        if path.exists() and path.read_bytes() != content.encode():
            raise UserError(f"{path} holds other rows. Choose another folder.")
        (folder / "images").mkdir(parents=True, exist_ok=True)
        for name, image in images.items():
            image.save(folder / name, compress_level=1)
        path.write_text(content)


def _draw_example(
    rng: random.Random, font: ImageFont.FreeTypeFont | ImageFont.ImageFont
) -> tuple[Image.Image, list[int], str]:
    """Draw digits in random cells, and a red box around one. Returns the image, its `bbox` and that digit."""
    cell_side = IMAGE_SIDE // GRID
    centres = []
    for cell in rng.sample(range(GRID**2), DIGITS):
        row, column = divmod(cell, GRID)
        x = column * cell_side + cell_side // 2
        y = row * cell_side + cell_side // 2
        centres.append((x, y))
    digits = rng.sample("0123456789", DIGITS)

    image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), "white")
    draw = ImageDraw.Draw(image)
    for centre, digit in zip(centres, digits, strict=True):
        draw.text(centre, digit, fill="black", font=font, anchor="mm")
    draw.rectangle(_square(centres[0], BOX_SIDE // 2), outline="red", width=4)
    bbox = _square(centres[0], BOX_SIDE // 2 + MARGIN)
    return image, bbox, digits[0]


def _square(centre: tuple[int, int], half_side: int) -> list[int]:
    """Return the corners x1, y1, x2, y2 of a square."""
    x, y = centre
    return [x - half_side, y - half_side, x + half_side, y + half_side]
