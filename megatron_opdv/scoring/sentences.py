"""Grades a response that gives an open answer among other words, as "The sign says STOP." does.

An open answer is free text, not a choice among options. Tokens here are the lower-case words and numbers of
`tokenize`, not a model's. A response is "unread" (None) if no single answer can be told from it. "Neutral"
words propose no answer: they are fillers, or repeat the question.
"""

import re
from itertools import pairwise

from megatron_opdv.scoring.text import normalize
from megatron_opdv.scoring.tokens import ARTICLES, NUMERALS, answer_tokens, is_number, tokenize
from megatron_opdv.scoring.words import DOUBT, NEGATION

# Words that deny an answer, or offer a second one.
_HEDGES = {"not", "no", "never", "or", "cannot", "can't", "isn't", "don't", "than", "不", "没", "非", "或"}
_FILLER_TEXT = (
    "a an the it its s this that there they is are was were be of in on at to has have says reads shows "
    "shown written appears seems looks like i see can think answer final image picture photo text word color "
    "colour colored 是 为 的 了 有 在 这 那 它 个 图 片 中 上 面 写 着 答 案 显 示 颜"
)
# Words around an answer, which never count as a second candidate.
_FILLERS = set(_FILLER_TEXT.split())
_LINKING_VERBS = {"is", "are", "s", "shows", "contains", "holds", "has", "see"}
_PREPOSITIONS = {"of", "in", "on", "at", "with", "from", "inside"}
# A question with one of these asks for a transcription or a name.
_ASKS_FOR_TEXT = {"text", "written", "printed", "say", "says", "read", "name", "title", "transcribe"}
# Beside another number, "one" is a pronoun and 一 a part of many words.
_AMBIGUOUS_NUMERALS = {"one", "一"}

_SECOND_CLAUSE = re.compile(
    r"""
      [.,;:!][ ]                                # "red, blue"
    | [\n/&]                                    # "red/blue"
    | \b(?: and | or | but | than | except )\b  # "red or blue"
    """,
    re.VERBOSE | re.IGNORECASE,
)


def grade_sentence(text: str, answer: str, problem: str) -> bool | None:
    """Decide whether a text gives an open answer, and no other.

    Args:
        text: The part of a response that states its answer.
        answer: The right answer.
        problem: The question. A response may repeat its words.

    Returns:
        True or False, or None where no single answer can be read from the text.
    """
    given = tokenize(text)
    expected = answer_tokens(answer)
    question = tokenize(problem.replace("<image>", " "))
    if not given or not expected:
        return None

    if expected in (["yes"], ["no"]):
        if {"yes", "no"} & set(given) != {given[0]}:  # it must open with one, and not hold the other
            return None
        return given[0] == expected[0]

    if len(expected) == 1 and is_number(expected[0]):
        number = _only_number(given, question)
        return None if number is None else number == expected[0]

    # Words that propose no answer: fillers, and those that only repeat the question.
    neutral_words = _FILLERS | (set(question) - _HEDGES - _offered_alternatives(question))
    if _contains(given, expected):
        adds_nothing = set(given) - set(expected) <= neutral_words
        if adds_nothing or _asserts(text, answer, question, neutral_words):
            return True
        return None

    # A short and unhedged statement of something else is wrong. Anything longer is left unread.
    new_words = [token for token in given if token not in neutral_words]
    if len(new_words) <= len(expected) + 1 and _HEDGES.isdisjoint(new_words):
        return False
    return None


def _contains(tokens: list[str], phrase: list[str]) -> bool:
    """Whether the tokens of `phrase` occur one after another in `tokens`."""
    starts = range(len(tokens) - len(phrase) + 1)
    return any(tokens[start : start + len(phrase)] == phrase for start in starts)


def _asserts(text: str, answer: str, question: list[str], neutral_words: set[str]) -> bool:
    """Whether `text` is one clause that names the answer, as "The card is the ace of hearts." names "ace".

    Only the first words of what the clause asserts count, so a response cannot be right for two answers
    by naming both.

    Args:
        question: The question's tokens.
        neutral_words: The words that add nothing to the question.
    """
    # With the answer replaced by "_", an "and" or a "not" within the answer does not count.
    blanked = re.sub(re.escape(normalize(answer)), "_", text, flags=re.IGNORECASE).strip()
    if _SECOND_CLAUSE.search(blanked) or NEGATION.search(blanked) or DOUBT.search(blanked):
        return False

    expected = answer_tokens(answer)
    claim = _claim(tokenize(text), neutral_words - set(expected))
    if claim and claim[0] in ARTICLES:
        claim = claim[1:]
    if claim[: len(expected)] != expected:
        return False

    detail = claim[len(expected) :]
    if not detail:
        return True
    # In a transcription or a name every word counts: "Bank of America" is not "Bank".
    after_answer = blanked.partition("_")[2]
    is_name = not answer.islower() and not after_answer.islower()
    if is_name or not _ASKS_FOR_TEXT.isdisjoint(question):
        return False
    # Words may follow the answer only as a phrase such as "of hearts", which names no other candidate of the
    # question and starts no second statement.
    signs_of_another_answer = (_offered_alternatives(question) - _FILLERS) | _LINKING_VERBS
    return detail[0] in _PREPOSITIONS and signs_of_another_answer.isdisjoint(detail)


def _claim(clause: list[str], neutral_words: set[str]) -> list[str]:
    """Return the tokens that a clause asserts: its predicate, or its subject if the predicate is neutral."""
    for index, token in enumerate(clause):
        if token in _LINKING_VERBS:
            subject = clause[:index]
            predicate = clause[index + 1 :]
            return subject if set(predicate) <= neutral_words else predicate
    return clause


def _only_number(given: list[str], question: list[str]) -> str | None:
    """Return the one number that a response's tokens state. None for several, none, or a hedged one."""
    given = _numerals_as_digits(given)
    question_pairs = set(pairwise(question))
    numbers = set()
    for previous, token in pairwise(["", *given]):
        # A number repeated from the question with the word before it, as in "row 2", is no candidate.
        is_repeated = (previous, token) in question_pairs and _is_content_word(previous)
        if is_number(token) and not is_repeated:
            numbers.add(token)
    if len(numbers) != 1:
        return None

    number = numbers.pop()
    index = given.index(number)
    # A hedge such as "not" or "than" counts up to three tokens before the number, and one after it.
    before = given[max(0, index - 3) : index]
    after = given[index + 1 : index + 2]
    return number if _HEDGES.isdisjoint(before + after) else None


def _is_content_word(token: str) -> bool:
    return token not in _FILLERS and token not in _HEDGES and not is_number(token)


def _numerals_as_digits(tokens: list[str]) -> list[str]:
    """Write "two" as "2". "One" stays a word if the tokens hold any other number."""
    unambiguous = [token for token in tokens if token not in _AMBIGUOUS_NUMERALS]
    has_other_number = any(is_number(token) or token in NUMERALS for token in unambiguous)
    kept = _AMBIGUOUS_NUMERALS if has_other_number else set()
    return [token if token in kept else NUMERALS.get(token, token) for token in tokens]


def _offered_alternatives(question: list[str]) -> set[str]:
    """Return the tokens around each "or" of a question, which are its candidates: "Is it red or blue?"."""
    alternatives: set[str] = set()
    for index, token in enumerate(question):
        if token in ("or", "或", "还"):
            # One token before the "or", and three after it, as in "red or a dark blue".
            alternatives.update(question[max(0, index - 1) : index + 4])
    return alternatives
