"""Adds options and image marks to a question, and checks its text. A bad one raises ValueError."""

import ast
import re
import reprlib
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from megatron_opdv.data.records.columns import OPTION_COLUMNS
from megatron_opdv.data.types import IMAGE_MARK

MAX_TEXT = 1_000_000  # characters; a tokenizer needs hundreds of bytes of memory for each
_NUMBERED = re.compile(r"<image[ _]?(\d{1,3})>")
_PLACEHOLDER = re.compile(r"<(video|audio|ref-object|bbox)>")


def checked_text(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(f"a text has {len(text):,} characters, and the limit is {MAX_TEXT:,}; shorten it")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError("the text holds half of a character (a lone \\ud800-\\udfff escape); remove it")
    return text


def refuse_placeholders(text: str) -> None:
    for name in dict.fromkeys(_PLACEHOLDER.findall(text)):
        if f"</{name}>" in text:  # "answer in <bbox>...</bbox>" is an instruction, not a placeholder
            continue
        if name in ("video", "audio"):
            raise ValueError(f"<{name}> is not supported, only images are; remove the row, or give a frame")
        raise ValueError(
            f"<{name}> is a placeholder, which is not filled in; write the text that it stands for"
        )


def read_options(listed: Any, fields: dict[str, Any]) -> list[str]:
    """The options, from a list (or a list written as text in a cell), or else from columns A, B, ..."""
    if isinstance(listed, str):
        try:
            listed = (
                ast.literal_eval(checked_text(listed).strip())
                if listed.lstrip()[0] in "[{"
                else listed.splitlines()
            )
        except (SyntaxError, ValueError, TypeError, MemoryError):
            listed = [listed]
    if isinstance(listed, dict) and [str(key).upper() for key in sorted(listed, key=str)] == [
        *ascii_uppercase[: len(listed)]
    ]:
        listed = [listed[key] for key in sorted(listed) if listed[key] is not None]
    if listed is None or listed == []:
        names = next((names for names in OPTION_COLUMNS if {*names[:2]} <= fields.keys()), [])
        listed = [fields[name] for name in takewhile(fields.__contains__, names)]
        # A column `h` after a gap is a box's height, not option H.
        if later := [name for name in names[len(listed) :] if name in fields and name != "h"]:
            raise ValueError(f"option {later[0][-1].upper()} follows an empty one; fill that, or move it up")
        if not listed:
            return []
    if not (
        isinstance(listed, list)
        and 2 <= len(listed) <= 26
        and all(isinstance(each, str | int | float) for each in listed)
    ):
        raise ValueError(
            f'the options must be a list of 2 to 26 texts, like ["red", "blue"], not {reprlib.repr(listed)}'
        )
    texts = [str(each).strip() for each in listed]
    bare = [
        re.sub(rf"^\(?{letter}[.):]\s*", "", text)
        for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    return bare if all(map(str.__ne__, bare, texts)) else texts


def with_options(problem: str, options: list[str]) -> str:
    """The question with its options under it, unless it lists them itself."""
    pairs = list(zip(ascii_uppercase, options, strict=False))
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", problem) for letter, text in pairs):
        return problem
    return "\n".join([problem.rstrip(), *(f"{letter}. {text}" for letter, text in pairs)])


def marked(problem: str, images: int) -> str:
    """The question with exactly one IMAGE_MARK for each image."""
    numbers = list(dict.fromkeys(map(int, _NUMBERED.findall(checked_text(problem)))))
    if numbers and IMAGE_MARK not in problem:
        return _numbered(problem, numbers, images)
    marks = problem.count(IMAGE_MARK)
    if marks == 0:
        return f"{IMAGE_MARK}\n" * images + problem
    if marks != images:
        raise ValueError(
            f"the question has {marks} {IMAGE_MARK} mark(s), but `images` has {images}; give one for each"
        )
    return problem


def _numbered(problem: str, numbers: list[int], images: int) -> str:
    """Turn the first <image N> of each N into a mark. If they are out of order, put all images first."""
    if absent := [number for number in numbers if not 1 <= number <= images]:
        raise ValueError(
            f"the question names <image {absent[0]}>, but the row has {images} image(s), counted from 1"
        )
    in_place = set(numbers) if numbers == list(range(1, images + 1)) else set()
    first = "" if in_place else "".join(f"image {n}: {IMAGE_MARK}\n" for n in range(1, images + 1))

    def mark(match: re.Match[str]) -> str:
        is_first = int(match[1]) in in_place
        in_place.discard(int(match[1]))
        return IMAGE_MARK if is_first else f"image {match[1]}"

    return first + _NUMBERED.sub(mark, problem)
