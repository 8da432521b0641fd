"""The quickstart's task: read the one digit of several that has a red box around it."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from megatron_opdv.errors import UserError
from megatron_opdv.storage import json_line

QUESTION = "<image>What digit is inside the red box? Answer with the digit only."
ROWS = {"train": 48, "test": 100}
SIDE, GRID, DIGITS, FONT_SIZE, BOX, MARGIN = 512, 4, 10, 48, 72, 10


def write_demo(folder: Path, seed: int = 0) -> None:
    """Write train.jsonl, test.jsonl and their images. The same seed gives the same files."""
    font = ImageFont.load_default(FONT_SIZE)
    for split, count in ROWS.items():
        path, lines, images = folder / f"{split}.jsonl", [], {}
        for index in range(count):
            name = f"images/{split}_{index:03d}.png"
            images[name], box, digit = _draw(random.Random(f"{seed}/{split}/{index}"), font)
            lines.append(json_line({"images": [name], "problem": QUESTION, "bbox": box, "answer": digit}))
        if path.exists() and path.read_bytes() != "".join(lines).encode():
            raise UserError(f"{path} holds other rows. Choose another folder.")
        (folder / "images").mkdir(parents=True, exist_ok=True)
        for name, image in images.items():
            image.save(folder / name, compress_level=1)
        path.write_text("".join(lines))


def _draw(
    rng: random.Random, font: ImageFont.FreeTypeFont | ImageFont.ImageFont
) -> tuple[Image.Image, list[int], str]:
    image, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // GRID
    pen = ImageDraw.Draw(image)
    places = rng.sample(range(GRID**2), DIGITS)
    centres = [(place % GRID * cell + cell // 2, place // GRID * cell + cell // 2) for place in places]
    digits = rng.sample("0123456789", DIGITS)
    for centre, digit in zip(centres, digits, strict=True):
        pen.text(centre, digit, fill="black", font=font, anchor="mm")
    (x, y), half = centres[0], BOX // 2
    pen.rectangle((x - half, y - half, x + half, y + half), outline="red", width=4)
    half += MARGIN
    return image, [x - half, y - half, x + half, y + half], digits[0]
