"""Adds options and image marks to a question, and checks its text. A bad one raises ValueError.

`problem` is the question's text, and a "mark" is the `<image>` placeholder in it. `fields` are a record's
filled columns under their known names.
"""

import ast
import re
import reprlib
from string import ascii_uppercase
from typing import Any

from megatron_opdv.data.records.columns import OPTION_COLUMNS, Fields, field_value
from megatron_opdv.data.types import IMAGE_MARK

MAX_TEXT = 1_000_000  # characters; a tokenizer needs hundreds of bytes of memory for each
_NUMBERED_MARK = re.compile(r"<image[ _]?(\d{1,3})>")
_PLACEHOLDER = re.compile(r"<(video|audio|ref-object|bbox)>")


def checked_text(text: str) -> str:
    """Return `text` unchanged. Raises ValueError if it is too long, or cannot be encoded as UTF-8."""
    if len(text) > MAX_TEXT:
        raise ValueError(f"a text has {len(text):,} characters, and the limit is {MAX_TEXT:,}; shorten it")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError("the text holds half of a character (a lone \\ud800-\\udfff escape); remove it")
    return text


def parse_literal(text: str) -> Any:
    """Parse a list or dict that Python printed into a cell. Raises ValueError if it is no such thing."""
    try:
        return ast.literal_eval(checked_text(text).strip())
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from None


def refuse_placeholders(text: str) -> None:
    """Raise ValueError if the text has a placeholder that other trainers fill in, such as <video>."""
    for name in dict.fromkeys(_PLACEHOLDER.findall(text)):
        if f"</{name}>" in text:  # "answer in <bbox>...</bbox>" is an instruction, not a placeholder
            continue
        if name in ("video", "audio"):
            raise ValueError(f"<{name}> is not supported, only images are; remove the row, or give a frame")
        raise ValueError(
            f"<{name}> is a placeholder, which is not filled in; write the text that it stands for"
        )


def read_options(fields: Fields) -> list[str]:
    """Return the options of a multiple-choice question, without their letters; none for any other question.

    They come from `options`, as a list, a dict by letter, or either written as text; or else from the
    columns A, B, and so on.
    """
    options = field_value(fields, "options")
    if isinstance(options, str):
        options = _options_from_text(options)
    if isinstance(options, dict) and _is_keyed_by_letter(options):
        options = [options[key] for key in sorted(options) if options[key] is not None]
    if options is None or options == []:
        options = _options_from_columns(fields)
        if not options:
            return []
    if not _is_option_list(options):
        raise ValueError(
            f'the options must be a list of 2 to 26 texts, like ["red", "blue"], not {reprlib.repr(options)}'
        )
    return _without_letters([str(option).strip() for option in options])


def with_options(problem: str, options: list[str]) -> str:
    """Return the question with its lettered options under it, unless it already lists them all."""
    lettered = list(zip(ascii_uppercase, options, strict=False))
    if all(re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", problem) for letter, text in lettered):
        return problem
    lines = [f"{letter}. {text}" for letter, text in lettered]
    return "\n".join([problem.rstrip(), *lines])


def with_image_marks(problem: str, image_count: int) -> str:
    """Return the question with exactly one IMAGE_MARK for each image. If it has none, they go before it.

    Numbered marks such as `<image 1>` are converted. It raises ValueError if the marks do not fit the images.
    """
    numbers = [int(digits) for digits in _NUMBERED_MARK.findall(checked_text(problem))]
    if numbers and IMAGE_MARK not in problem:
        return _replace_numbered_marks(problem, list(dict.fromkeys(numbers)), image_count)
    marks = problem.count(IMAGE_MARK)
    if marks == 0:
        return f"{IMAGE_MARK}\n" * image_count + problem
    if marks != image_count:
        raise ValueError(
            f"the question has {marks} {IMAGE_MARK} mark(s), but `images` has {image_count}; "
            "give one for each"
        )
    return problem


def _options_from_text(text: str) -> Any:
    """Parse a cell that holds a printed list or dict, or else one option a line."""
    if not text.lstrip().startswith(("[", "{")):
        return text.splitlines()
    try:
        return parse_literal(text)
    except ValueError:
        return [text]  # refused by the caller, whose message shows the text


def _is_keyed_by_letter(options: dict[Any, Any]) -> bool:
    """Return whether the keys are A, B, C and so on, in either case, with no gap."""
    letters = [str(key).upper() for key in sorted(options, key=str)]
    return letters == list(ascii_uppercase[: len(options)])


def _options_from_columns(fields: Fields) -> list[Any]:
    """Return the options that a record gives in columns such as A, B, C or option_a, option_b.

    There are none unless the first two are filled. Raises ValueError if one follows an empty column.
    """
    for names in OPTION_COLUMNS:
        if names[0] in fields and names[1] in fields:
            break
    else:
        return []

    options = []
    after_gap = False
    for name in names:
        if name not in fields:
            after_gap = True
        elif not after_gap:
            options.append(fields[name])
        elif name != "h":  # a column `h` after a gap is a box's height, not option H
            raise ValueError(f"option {name[-1].upper()} follows an empty one; fill that, or move it up")
    return options


def _is_option_list(options: Any) -> bool:
    """Return whether `options` is a list of 2 to 26 texts or numbers."""
    if not isinstance(options, list) or not 2 <= len(options) <= len(ascii_uppercase):
        return False
    return all(isinstance(option, str | int | float) for option in options)


def _without_letters(options: list[str]) -> list[str]:
    """Strip "A. ", "(B) " and the like from the options, but only if each starts with its own letter."""
    stripped = []
    for letter, text in zip(ascii_uppercase, options, strict=False):
        prefix = re.match(rf"\(?{letter}[.):]\s*", text)
        if not prefix:
            return options
        stripped.append(text[prefix.end() :])
    return stripped


def _replace_numbered_marks(problem: str, numbers: list[int], image_count: int) -> str:
    """Turn the first <image N> of each N into an IMAGE_MARK, and any later one into the words "image N".

    If the question does not name every image in order, all the images are put before it instead.

    Args:
        problem: The question.
        numbers: The distinct values of N, in the order in which they first appear.
        image_count: The number of the row's images.
    """
    for number in numbers:
        if not 1 <= number <= image_count:
            raise ValueError(
                f"the question names <image {number}>, but the row has {image_count} image(s), counted from 1"
            )

    all_numbers = list(range(1, image_count + 1))
    if numbers == all_numbers:
        prefix = ""
        unmarked = set(numbers)
    else:
        prefix = "".join(f"image {number}: {IMAGE_MARK}\n" for number in all_numbers)
        unmarked = set()

    def replacement(match: re.Match[str]) -> str:
        number = int(match[1])
        if number in unmarked:
            unmarked.remove(number)
            return IMAGE_MARK
        return f"image {match[1]}"

    return prefix + _NUMBERED_MARK.sub(replacement, problem)
