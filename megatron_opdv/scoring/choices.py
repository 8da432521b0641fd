"""Which option a response chose, in English or Chinese.

An option counts only where it is a whole statement: after "the answer is", on the first or the last line,
or at the end of the only sentence. One that is merely mentioned never counts, as it may be a step of the
working. Reading the wrong letter is worse than reading none, so rarer forms are left to the LLM judge.
"""

import re
from collections.abc import Mapping

from megatron_opdv.scoring.text import normalize, with_answer_tags
from megatron_opdv.scoring.words import DOUBT, NEGATION, SECOND_THOUGHT

# Markdown's and LaTeX's marks, and quotes: **B**, $B$, "B"
_MARKUP = re.compile(r'[*_`$"]')

# The words that announce an answer. They must open their clause: what stands before them, as in
# "Some say the answer is", may change their meaning.
_DECLARATION = re.compile(
    r"""
    (?:
        (?: ^ | (?<=[.,;:!。\n]) | (?<=<answer>)                        # the start of a clause,
          | \b(?: so | thus | therefore | hence | but | I[ ]think )\b   # or a word that opens one
        )
        [^\w\n]{0,8}                                                    # spaces, a bullet
        (?: (?: (?:the|my|final|correct|best|right)[ ] )*               # "the final answer is"
            (?: answer | (?<=[a-z][ ]) (?:option|choice) )              # "best option:", but not "Option:"
            (?: [ ]is\b:? | [ ]?[:\n] | [ ]-[ ] )
          | I[ ](?:choose|select|pick)\b                                # "I choose"
          | (?: 所以 | 因此 | 故 | 我 | 应该? | 正确的? | 最佳 | 最终 )*    # "所以正确答案是", "故选"
            (?: 答案\]?[是为]?:? | 选项[是为]:? | 选择?(?=[ (]*[A-Z]) )
        )
      | <answer>                                                        # from `with_answer_tags`
    )
    \s*
    """,
    re.VERBOSE | re.IGNORECASE,
)

# The start of a sentence, up to its predicate.
_SUBJECT_AND_VERB = re.compile(
    r"""
      (?:I[ ]think[ ])?
      (?: (?P<it>it) | this | the[ ][\w ]+? ) (?: [ ]is | [ ]are | 's ) [ ]     # "It's ", "The car is "
    | \w*?是                                                                    # "车是"
    """,
    re.VERBOSE | re.IGNORECASE,
)

# What may follow an option that is a statement of its own.
_END_OF_STATEMENT = r"""(?x:
    (?= [ .。}]* (?:\n|\Z)                  # the end of the line
      | [.,;][ ] | 。                       # "B. The sky ..."
      | ,?[ ]? (?:because|since|因为)       # "B because ..."
    )
)"""

_LIST_OF_OPTIONS = re.compile(
    r"""
      ^ [(\[ -]* [A-Z] (?:[.:)\]]|$)        # an item: "A. red", "- (B) blue", "C"
    | (?:options|choices): $                # a heading
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_BREAK = re.compile(r"[.!?] |[。\n]")
_CLAUSE_BREAK = re.compile(r"[.!?] |[,;:。\n]")
_DIGIT_OR_LONE_LETTER = re.compile(r"\d|^[A-Za-z]$")
_LEADING_ARTICLE = re.compile(r"^(?:the|an?) ")


def extract_choice(response: str, options: Mapping[str, str]) -> str | None:
    """Read which option a response chose.

    Args:
        response: The model's text. Its thinking is ignored.
        options: Each option's text by its key, such as `{"A": "red", "B": "blue"}`.

    Returns:
        The key, or None if the response chose no option, several, or unclearly.
    """
    options = {key: _clean_option(option) for key, option in options.items() if key}
    # `with_answer_tags` drops the thinking and LaTeX's formatting, and rewrites each tagged or boxed answer
    # as "<answer>B", which `_DECLARATION` then finds.
    text = _MARKUP.sub("", with_answer_tags(response)).strip()
    key = _whole_option(text, options)
    if key:
        return key

    declarations = list(_DECLARATION.finditer(text))
    if not declarations:
        return (
            _opening_letter(text, options)
            or _closing_letter(text, options)
            or _predicate_option(text, options)
        )

    start = declarations[-1].end()  # the last one counts, as models correct themselves
    if _denies_or_doubts(text[:start].rstrip(": \n")):
        return None
    statement = text[start:]
    return (
        _whole_option(statement, options)
        or _opening_letter(statement, options, declared=True)
        or _predicate_option(statement, options)
    )


def _clean_option(option: object) -> str:
    """Return an option's text normalised, and without markup or a final full stop."""
    text = normalize(str(option))
    return _MARKUP.sub("", text).strip(" .。")


def _letter_pattern(key: str, option: str) -> str:
    """Return a regular expression for "B", "(B)", "Option B", "B. blue" and "B is correct"."""
    letter = rf"(?i:option |选项)?[(\[]?{re.escape(key)}[)\]]?"
    option_text = rf"[ .:,、-]*\(?(?i:{re.escape(option)})\)?"
    approval = " is correct| is the (?:correct|best) answer"
    return f"{letter}(?:{option_text})??(?:{approval})?"


def _whole_option(text: str, options: Mapping[str, str]) -> str | None:
    """Return the key of the one option that is all of `text`, by its letter or by its own text."""
    text = text.strip(" \n.。")
    patterns = {key: _letter_pattern(key, option) for key, option in options.items()}
    keys = {key for key, pattern in patterns.items() if re.fullmatch(pattern, text)}
    # Try the options' exact texts before ignoring case, as "(a)" may be the text of option B.
    if not keys and len(text) > 1:
        keys = {key for key, option in options.items() if option == text}
    if not keys:
        for key, option in options.items():
            is_letter = re.fullmatch(patterns[key], text, re.IGNORECASE)
            is_text = text and _without_article(option) == _without_article(text)
            if is_letter or is_text:
                keys.add(key)
    return keys.pop() if len(keys) == 1 else None


def _opening_letter(text: str, options: Mapping[str, str], declared: bool = False) -> str | None:
    """Return the option letter that `text` opens with, as in "B. The sky ...", or None.

    The letter must be a statement of its own, and the rest of the text must not take it back.

    Args:
        declared: Whether words such as "the answer is" came before `text`.
    """
    for key, option in options.items():
        match = re.match(_letter_pattern(key, option) + _END_OF_STATEMENT, text)
        if not match:
            continue
        rest = text[match.end() :]
        # In "A. Lincoln is shown", the A names no option. An option's letter is followed by that option's
        # text, which may be cut short.
        rest_of_line = rest.partition("\n")[0].strip(" .。").casefold()
        is_label = option.casefold() in rest_of_line or option.casefold().startswith(rest_of_line)
        if (declared or is_label) and _upholds_choice(key, rest, options):
            return key
    return None


def _closing_letter(text: str, options: Mapping[str, str]) -> str | None:
    """Return the option letter that opens the last of several lines, or None.

    It does not count if the line before denies or doubts it, or if earlier lines list the options.
    """
    *earlier_lines, last_line = text.split("\n")
    if not earlier_lines or _denies_or_doubts(earlier_lines[-1].rstrip(":")):
        return None
    if _LIST_OF_OPTIONS.search("\n".join(earlier_lines)):
        return None
    return _opening_letter(last_line, options)


def _predicate_option(text: str, options: Mapping[str, str]) -> str | None:
    """Return the key of the option that ends a lone sentence such as "The car is blue.", or None.

    The words before the option must not deny or doubt it. An option's text that has a digit or is one letter
    does not count. A bare option letter counts only after "It is".
    """
    if text.startswith("不是"):  # "not this, but that"
        text = text.rpartition("而")[2]
    subject = _SUBJECT_AND_VERB.match(text)
    if not subject or _denies_or_doubts(subject[0]):
        return None
    predicate = text[subject.end() :].rstrip(".。的")
    key = _whole_option(predicate, options)
    if key is None:
        return None

    # A number may be a step of the working, and in "The centre is C" the letter names a point.
    option = options[key]
    if _without_article(predicate) == _without_article(option):
        return None if _DIGIT_OR_LONE_LETTER.search(predicate) else key
    if subject["it"] or (option and option in predicate):
        return key
    return None


def _denies_or_doubts(lead_in: str) -> bool:
    """Whether the words before a statement deny it, or only suppose it."""
    sentence = _SENTENCE_BREAK.split(lead_in)[-1]
    clause = _CLAUSE_BREAK.split(lead_in)[-1]
    return bool(DOUBT.search(sentence) or NEGATION.search(clause))


def _upholds_choice(key: str, rest: str, options: Mapping[str, str]) -> bool:
    """Whether `rest`, the text after a response has chosen the option `key`, leaves that choice standing.

    It must have no second thought, deny nothing but other options, and mention those only to deny them.
    """
    if SECOND_THOUGHT.search(rest):
        return False
    for clause in _CLAUSE_BREAK.split(rest):
        mentioned = {other for other, option in options.items() if _mentions(clause, other, option)}
        if NEGATION.search(clause):
            if key in mentioned or not mentioned:
                return False
        elif mentioned - {key}:
            return False
    return True


def _mentions(clause: str, key: str, option: str) -> bool:
    """Whether a clause holds an option's key or its text, other than as a part of a word."""
    names = [re.escape(key)]
    if option:
        names.append(f"(?i:{re.escape(_without_article(option))})")
    return any(re.search(rf"(?<![0-9A-Za-z]){name}(?![0-9A-Za-z])", clause) for name in names)


def _without_article(text: str) -> str:
    return _LEADING_ARTICLE.sub("", text.casefold())
