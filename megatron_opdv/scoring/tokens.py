"""Splits a text into the words, numbers and signs by which open answers are compared."""

import re
from decimal import Decimal

from megatron_opdv.scoring.text import normalize

ARTICLES = {"a", "an", "the"}

_ENGLISH_NUMERALS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
# The digits for each number that may be written as a word.
NUMERALS = {word: str(value) for value, word in enumerate(_ENGLISH_NUMERALS.split())}
NUMERALS |= {word: str(value) for value, word in enumerate("零一二三四五六七八九十")}
NUMERALS["两"] = "2"

# A negative amount as accounts write it: "(12.50)", "$(1,200)", "($ 5)". The group holds the amount.
ACCOUNTING_NEGATIVE = re.compile(r"[$€£¥]?\([$€£¥]? ?(\d[\d,]*(?:\.\d+)?)\)")
# The "-$" of "-$12"
_MINUS_AND_CURRENCY = re.compile(r"-[$€£¥] ?(?=\d)")
_TOKEN = re.compile(
    r"""
      (?: (?<![\w)]) - )?                           # a number's minus, but not the hyphen of "A-1"
      (?: \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)?     # 1,200.50
        | \d+ (?:\.\d+)?                            # 1200.50
        | (?<![\w.]) \.\d+                          # .5
      )
    | [一-鿿]                                       # one Chinese character
    | (?: (?![一-鿿]) [^\W\d_] )+ (?:'t)?           # a word of any other letters: red, isn't
    | [+#<>=]                                       # a sign that tells answers apart: C++, C#
    """,
    re.VERBOSE,
)


def tokenize(text: str) -> list[str]:
    """Split a text into lower-case words, numbers in one spelling, and a few signs. The rest is dropped."""
    text = normalize(text).casefold().replace("–", "-")
    negative = ACCOUNTING_NEGATIVE.fullmatch(text.strip(" ."))
    if negative:
        text = f"-{negative[1]}"
    text = _MINUS_AND_CURRENCY.sub("-", text)
    return [_canonical_number(token) if is_number(token) else token for token in _TOKEN.findall(text)]


def answer_tokens(text: str) -> list[str]:
    """Tokenize an answer, drop its leading article, and write a lone numeral such as "two" in digits."""
    tokens = tokenize(text)
    if len(tokens) > 1 and tokens[0] in ARTICLES and tokens[1].isalpha():
        tokens = tokens[1:]
    if len(tokens) == 1:
        return [NUMERALS.get(tokens[0], tokens[0])]
    return tokens


def is_number(token: str) -> bool:
    """Whether a token from `tokenize` is a number in digits."""
    return token[-1].isdecimal()


def _canonical_number(number: str) -> str:
    """Turn 1,000.50 into 1000.5. An integer keeps its leading zeros: they matter on a plate or a door."""
    number = number.replace(",", "")
    if "." not in number:
        return number
    return f"{Decimal(number):f}".rstrip("0").rstrip(".")
