"""A spreadsheet's number as its cell shows it, so that an answer is the text that its author saw."""

import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

# A format's tokens: quoted text, [a colour, currency or condition], an escaped, spacing or filling
# character, the word General, an exponent's mark, or any single character.
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|(?i:general)|[Ee][+-]|.', re.DOTALL)
_DIGIT_PLACEHOLDERS = ("0", "#", "?")  # only "0" shows a digit that is not significant
_MIXED_FRACTION = re.compile(r"#\\? \?+/(?P<denominator>\?+)")


def as_shown(number: Decimal, number_format: str) -> str:
    """Return `number` as a cell with this Excel number format shows it.

    Raises:
        ValueError: If the format has an exponent, a condition, or a fraction other than "# ?/?".
    """
    sections = _split_sections(number_format)
    tokens, sign = _choose_section(sections, number)

    fraction = _MIXED_FRACTION.fullmatch("".join(tokens))
    if fraction:
        return sign + _mixed_fraction(abs(number), denominator_digits=len(fraction["denominator"]))
    has_condition = any(re.match(r"\[[<>=]", token) for token in sections[0])
    has_fraction_or_exponent = any(token.upper() in ("/", "E+", "E-") for token in tokens)
    if has_condition or has_fraction_or_exponent:
        raise ValueError(f"has the number format {number_format!r}, which is not read; format it as Text")

    magnitude = abs(number).scaleb(2 * tokens.count("%"))  # each % multiplies by 100
    shown = sign + _render(magnitude, tokens)
    return " ".join(shown.split())  # accounting formats pad with spaces


def _split_sections(number_format: str) -> list[list[str]]:
    """Return the tokens of each section of a format: for a positive number, a negative one, and zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _choose_section(sections: list[list[str]], number: Decimal) -> tuple[list[str], str]:
    """Return the section that applies to `number`, and the sign to put before it: "-" or ""."""
    if number < 0:
        has_negative_section = len(sections) > 1 and sections[1] != ["@"]  # "@" is a section for text
        if has_negative_section:
            return sections[1], ""
        return sections[0], "-"
    if number == 0 and len(sections) > 2:
        return sections[2], ""
    return sections[0], ""


def _mixed_fraction(number: Decimal, denominator_digits: int) -> str:
    """Write a non-negative number as the nearest mixed fraction, such as "2 1/3"."""
    nearest = Fraction(number).limit_denominator(10**denominator_digits - 1)
    whole, rest = divmod(nearest, 1)
    parts = [str(part) for part in (whole, rest) if part]
    return " ".join(parts) or "0"


def _render(number: Decimal, tokens: list[str]) -> str:
    """Write a non-negative number by the tokens of an Excel number format, such as those of "$#,##0.00".

    A slot is the index of a token that stands for a digit: 0, # or ?.
    """
    pieces = [_literal(token, number) for token in tokens]  # the text that each token shows
    digit_slots = [index for index, token in enumerate(tokens) if token in _DIGIT_PLACEHOLDERS]
    if not digit_slots:
        return "".join(pieces)
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole_slots = [index for index in digit_slots if index < point]
    decimal_slots = [index for index in digit_slots if index > point]

    # Each comma after the last digit divides by 1,000. Any other asks for thousands separators.
    scaling_commas = tokens[digit_slots[-1] :].count(",")
    groups_thousands = tokens.count(",") > scaling_commas
    precision = Decimal(1).scaleb(-len(decimal_slots))
    rounded = number.scaleb(-3 * scaling_commas).quantize(precision, ROUND_HALF_UP)
    whole, _, decimals = f"{rounded:f}".partition(".")

    min_whole_digits = tokens[:point].count("0")
    whole = whole.lstrip("0").zfill(min_whole_digits)
    if groups_thousands:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)  # 1234567 becomes 1,234,567
    # From the right, each slot takes one character, and the first slot takes all that are left.
    for index in reversed(whole_slots[1:]):
        pieces[index] = whole[-1:]
        whole = whole[:-1]
    first_slot = whole_slots[0] if whole_slots else point
    pieces[first_slot] = whole + pieces[first_slot]

    min_decimals = tokens[point:].count("0")
    decimals = decimals.rstrip("0").ljust(min_decimals, "0")
    for index, digit in zip(decimal_slots, decimals, strict=False):
        pieces[index] = digit
    return "".join(pieces)


def _literal(token: str, number: Decimal) -> str:
    """Return the text that a token shows, before any digit is put in a placeholder."""
    if token.lower() in ("general", "@"):
        return f"{number.normalize():f}"
    if token in _DIGIT_PLACEHOLDERS or token == ",":
        return ""
    if token.startswith("[$"):  # a currency and its locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token.startswith(("[", "*")):  # a colour, or a character that fills the cell
        return ""
    if token.startswith("_"):  # a space as wide as the next character
        return " "
    if token.startswith("\\"):
        return token[1:]
    return token.strip('"')
