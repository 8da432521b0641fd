"""A spreadsheet's number as its cell shows it, so that an answer is the text that its author saw."""

import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|(?i:general)|[Ee][+-]|.', re.DOTALL)
_DIGITS = ("0", "#", "?")


def as_shown(number: Decimal, number_format: str) -> str:
    """Apply a number format. One with exponents or conditions raises ValueError."""
    sections: list[list[str]] = [[]]  # for a positive number, a negative one, and zero
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    tokens = sections[0]
    sign = "-" if number < 0 else ""
    if number < 0 and len(sections) > 1 and sections[1] != ["@"]:
        tokens = sections[1]
        sign = ""
    elif number == 0 and len(sections) > 2:
        tokens = sections[2]

    if fraction := re.fullmatch(r"#\\? \?+/(\?+)", "".join(tokens)):
        return sign + _mixed_fraction(abs(number), denominator_digits=len(fraction[1]))
    has_condition = any(re.match(r"\[[<>=]", token) for token in sections[0])
    if has_condition or any(token.upper() in ("/", "E+", "E-") for token in tokens):
        raise ValueError(f"has the number format {number_format!r}, which is not read; format it as Text")
    shown = _fill(abs(number).scaleb(2 * tokens.count("%")), tokens)
    return " ".join((sign + shown).split())  # accounting formats pad with spaces


def _mixed_fraction(number: Decimal, denominator_digits: int) -> str:
    whole, rest = divmod(Fraction(number).limit_denominator(10**denominator_digits - 1), 1)
    return " ".join(str(part) for part in (whole, rest) if part) or "0"


def _fill(number: Decimal, tokens: list[str]) -> str:
    """Put the number's digits in the places that the tokens have for them."""
    point = tokens.index(".") if "." in tokens else len(tokens)
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    whole_places = [index for index in places if index < point]
    decimal_places = [index for index in places if index > point]
    pieces = [_literal(token, number) for token in tokens]
    if not places:
        return "".join(pieces)

    commas = [index for index, token in enumerate(tokens) if token == ","]
    thousands = sum(index > places[-1] for index in commas)  # each of these divides by 1,000
    rounded = number.scaleb(-3 * thousands).quantize(Decimal(1).scaleb(-len(decimal_places)), ROUND_HALF_UP)
    whole, _, decimals = f"{rounded:f}".partition(".")

    digits = whole.lstrip("0").zfill(sum(tokens[index] == "0" for index in whole_places))
    if len(commas) > thousands:
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    for index in reversed(whole_places[1:]):
        pieces[index] = digits[-1:]
        digits = digits[:-1]
    first = whole_places[0] if whole_places else point
    pieces[first] = digits + pieces[first]

    required = sum(tokens[index] == "0" for index in decimal_places)
    for index, digit in zip(decimal_places, decimals.rstrip("0").ljust(required, "0"), strict=False):
        pieces[index] = digit
    return "".join(pieces)


def _literal(token: str, number: Decimal) -> str:
    """What a token shows, before any digit is put in its place."""
    if token.lower() in ("general", "@"):
        return f"{number.normalize():f}"
    if token in (*_DIGITS, ",") or token[0] == "*":
        return ""
    if token[0] == "[":  # a currency, as in [$€-407], or a colour
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if token[0] == "_":
        return " "
    return token[1:] if token[0] == "\\" else token.strip('"')
