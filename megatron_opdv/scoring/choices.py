"""Which option a response chose, in English or Chinese.

Every mention of an option, by letter or by text, is found first. The words around it then say whether it is
declared the answer, rejected, or merely named. Where that leaves no single option, the result is None.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from megatron_opdv.scoring.text import after_marks, answer_text, plain

_CONTEXT = 80  # characters on each side of a mention that are read to classify it
_WORD = "0-9A-Za-zÀ-ɏ"  # unlike \w, without Chinese, which puts no space around a letter
_DECOR = r"""[\s*_`$"'()\[\]{}<>「」]"""
_NOUN = r"(?:(?:the )?(?:option|choice|letter)s?|选项)"
_LEAD = rf"{_DECOR}*(?:{_NOUN}{_DECOR}*|(?:the|an?) )?\Z"
_SURELY = r"(?:(?:therefore|thus|then|clearly|definitely|obviously|most likely|likely|probably|actually),? )?"

_pattern = partial(re.compile, flags=re.IGNORECASE)
_DECLARED_BEFORE = _pattern(
    r"(?:(?<!wrong )(?<!incorrect )\b(?:answer|ans|"
    r"(?:correct|best|right|final|closest|my|likely|appropriate|accurate) (?:option|choice|one|match|letter))"
    rf"(?:(?: (?:to|for|here|based|from|among|that)\b[^.\n:]{{0,50}}?)? {_SURELY}"
    rf"(?:is|(?:would|should|must|will) be)\b|'s|(?={_DECOR}*[:=\n-]))[\s*:=\"-]*{_SURELY}"
    r"|\b(?:choose|select|pick|go with|going with|chose|answer(?:ed)?(?! option| choice))\b:?"
    r"|(?<!错误)(?<!错误的)(?<!不正确的)(?:答案|(?:正确|最佳|合适|符合)的?选项)\]?[\s*]*"
    r"(?:应该|应当|应|就)?(?:是|为|选择|选)?[\s*]*:?|(?:选择|选|答)(?:的?是)?:?)" + _LEAD
)
_DECLARED_AFTER = _pattern(
    rf"{_DECOR}*(?:(?:is|are|seems|would be|must be) {_SURELY}(?:the )?"
    r"(?:correct|right(?! [a-z])|right (?:answer|one|option|choice)|best|answer|mo(?:re|st) likely"
    r"|only (?:one|option|choice) (?:that|which) (?:fits|matches))\b|[:-] ?correct\b"
    r"|(?:选项|项)?(?:才?是|为)?(?:正确|对的|最佳|答案|最?符合))"
)
_REJECTED_BEFORE = _pattern(
    r"(?:(?:\bnot|n't|\bcannot|\bnever)(?: (?:be|choose|select|pick|see|think it(?: is|'s)))?"
    r"|\b(?:no|neither|rather than|instead of|unlike|rul(?:es?|ed|ing) out|(?:eliminat|exclud)(?:e[sd]?|ing))"
    r"|\b(?:wrong|incorrect) (?:answer|option|choice)s?(?: is| are|:)"
    r"|不(?:可能|应该|应|能|会)?(?:是|选择|选|为)|排除了?|而非|并非|没有"
    r"|(?:错误|不正确)的?(?:答案|选项)[是为:])" + _LEAD
)
_REJECTED_AFTER = _pattern(
    rf"{_DECOR}*(?:(?:(?:is|are|seems?|looks?) (?:also |both |all |clearly )?|[:-] ?)"
    r"(?:wrong|incorrect|not\b|false|unlikely|impossible|ruled out)"
    r"|(?:is|are|does|do|ca)(?:n't|nnot| not)|can be (?:ruled out|eliminated)"
    r"|(?:选项|项)?[都均也]?是?(?:不对|错|不正确|不符|不是|不可能|可以?排除))"
)
_CLAUSE = r"(?:(?!\bbut\b|\bso\b)[^.;:。\n])*\Z"
_SUPPOSED = _pattern(r"(?:\b(?:if(?! you| we)|unless|whether)\b|如果|假如|是否)" + _CLAUSE)
# What follows from a condition, unless the condition is contrary to fact.
_CONSEQUENCE = _pattern(r"\A(?!.*\bwere\b).*\b(?:then\b[^,]*|(?:would|will) be)" + _LEAD)
_DESCRIBED = _pattern(
    rf"{_DECOR}*[a-z]+(?: ?n[o']t|nnot) "
    r"(?!(?:be |the )*(?:correct|right|answer|it|fit|match|work|possible)\b)"
)
_NAME_OF_A_PART = _pattern(
    r"(?:[∠△∆⊙]|\b(?:angle|point|vertex|side|line|segment|arc|triangle|circle)s? |[点角]|[$`])\Z"
)
_HEDGED = _pattern(
    rf"\b(?:might|may|tempt\w+|mistakenly|some|many people|at first|initially|first thought)\b{_CLAUSE}"
    rf"|(?:\b(?:while|although)|虽然){_LEAD}"
)
_POINTED_AT = _pattern(r"\b(?:matches|corresponds to|(?:which|that|it)(?: is|'s))" + _LEAD)
_JOINED = _pattern(
    rf"{_DECOR}*(?:(?:,? ?(?:or|and|nor)(?: maybe| possibly| perhaps)?|[,/&、和与]|或者?|还是)"
    rf"{_DECOR}*(?:{_NOUN}{_DECOR}*)?)?"
)
_CONCLUSION = _pattern(
    r"\b(?:so|therefore|thus|hence|in conclusion|leaves|leaving|actually)\b|因此|所以|综上|故"
)
_CORRECTED = _pattern(r"\b(?:wait|however|but|instead|correction|on (?:second|closer))\b")
_BARE_LETTER = _pattern(r"\w[ .。*_`)\]]*")
_UNSURE = _pattern(
    r"(?:can(?:not|'t)|unable to|impossible to|hard to) (?:be )?(?:tell|determine|say|answer|see)|not sure"
    r"|(?:not|n't) possible to|(?:not enough|too little|insufficient) (?:information|data|detail)"
    r"|(?:not|n't) (?:among|one of|listed|in the (?:options|choices))|no (?:correct |such )?(?:option|choice)"
    r"|(?:not|n't) match any|(?:no|not|n't)(?: \w+){0,2} (?:attached|provided|given)|please provide"
    r"|(?:don't|do not) know|none of|无法|不确定|不知道"
)
# In "A is" and "A or", A is an option's letter; in "A car" it is an article.
_AFTER_LETTER = _pattern(
    r" (?:is|are|was|or|and|nor|but|because|since|as|seems|looks|would|does|can|which|with|based|given|for|in"
    r"|here|fits|matches|says|must|should|then|isn't|doesn't|cannot|explanation|reason|the|this|it"
    r"|(?-i:[B-H]))\b(?!-)"
)
# In "is B", B is an option's letter; in "gate B" and "维生素C" the letter is part of a name.
_BEFORE_LETTER = _pattern(
    r"(?:\b(?:is|be|it's|or|and|nor|but|so|thus|hence|therefore|while|say|think|with|to|leaves|leaving|both"
    r"|either|probably|likely|maybe|definitely|between|actually|matches|supports|suggests|indicates|prefer"
    r"|(?-i:[A-H]))|[是为和与或者故而以此]|[^\w ]|\A) ?\Z"
)


@dataclass
class _Mention:
    start: int
    end: int
    keys: set[str]  # several for "A or B"
    by_letter: bool


def extract_choice(response: str, options: Mapping[str, str]) -> str | None:
    """The key in `options` that the response chose, or None when it chose none, several, or unclearly."""
    texts = {key: plain(str(value)).strip(" .。") for key, value in options.items()}
    after = after_marks(response)
    # \boxed{} may hold an intermediate result, so a letter that is declared after it wins.
    return _declared(after, texts) or _choice(answer_text(response), texts)


def _declared(text: str, texts: dict[str, str]) -> str | None:
    """The choice of a text that declares one by its letter."""
    declares = any(_DECLARED_BEFORE.search(_before(text, each.start)) for each in _letters(text, texts))
    return _choice(text, texts) if declares else None


def _choice(text: str, texts: dict[str, str]) -> str | None:
    if panels := [key for key in texts if _is_panel(texts[key]) and texts[key] == text.strip(" .*")]:
        return _only(set(panels))
    whole = text.strip(" \n.。*_`$\"'()[]{}:!").casefold()
    same = {k for k in texts if k.casefold() == whole} or {k for k in texts if texts[k].casefold() == whole}
    if whole and same:
        return _only(same)

    declared: _Mention | None = None
    named: list[_Mention] = []
    hedged: list[_Mention] = []  # these count only where nothing else is named
    rejected: set[str] = set()
    for mention in _mentions(text, texts):
        before = _before(text, mention.start)
        after = text[mention.end : mention.end + _CONTEXT].partition("\n")[0]
        if _REJECTED_BEFORE.search(before.rpartition("\n")[2]) or _REJECTED_AFTER.match(after):
            # "B does not have a shadow" need not reject B: it may be why B is right.
            if declared and declared.keys == mention.keys and _DESCRIBED.match(after):
                continue
            rejected |= mention.keys
            if declared and mention.by_letter and declared.keys <= mention.keys:
                declared = None
        elif after.lstrip("*) ").startswith("?"):
            continue
        elif supposed := _SUPPOSED.search(before):
            hedged += [mention] * bool(_CONSEQUENCE.search(supposed[0]))
        elif mention.by_letter and _HEDGED.search(before):
            hedged.append(mention)
        elif _DECLARED_BEFORE.search(before) or _DECLARED_AFTER.match(after):
            declared = mention  # the last one counts: models correct themselves
        else:
            named.append(mention)
    if declared and not _opens_list(text, declared, named):
        return _only(declared.keys)
    if declared:
        named = sorted([declared, *named], key=lambda mention: mention.start)
    return _from_named(text, [mention for mention in named or hedged if mention.keys - rejected], rejected)


def _only(keys: set[str]) -> str | None:
    return next(iter(keys)) if len(keys) == 1 else None


def _before(text: str, position: int) -> str:
    return text[max(0, position - _CONTEXT) : position]


def _starts_line(text: str, mention: _Mention) -> bool:
    return not _before(text, mention.start).rpartition("\n")[2].strip(" *_`-([")


def _opens_list(text: str, first: _Mention, named: list[_Mention]) -> bool:
    """Whether the next line starts with another letter, as when the options are gone through one by one."""
    others = [m for m in named if m.start > first.start and m.by_letter and m.keys != first.keys]
    if not others or not (_starts_line(text, first) and _starts_line(text, others[0])):
        return False
    return text.count("\n", first.start, others[0].start) == 1 and min(others[0].keys) > min(first.keys)


def _from_named(text: str, named: list[_Mention], rejected: set[str]) -> str | None:
    """With nothing declared: the only option left standing, or the one that opens or concludes."""
    letters = [mention for mention in named if mention.by_letter]
    if not named or (not letters and _UNSURE.search(text)):
        return None
    first, last = named[0], named[-1]
    heads = [mention for mention in letters if _starts_line(text, mention)]
    if heads == [last] and last.end - last.start > 2 and not text[last.end :].strip(" .*_)"):
        return _only(last.keys)  # the last line is an option, letter and text
    if ends := list(_CONCLUSION.finditer(text)):
        concluded = {key for mention in named if mention.start >= ends[-1].end() for key in mention.keys}
        if key := _only(concluded - rejected):
            return key if not letters or any(key in m.keys for m in letters) or letters[0].start > 3 else None
    if key := _only({key for mention in letters or named for key in mention.keys} - rejected):
        return key
    pointed = [m for m in letters if _POINTED_AT.search(_before(text, m.start))]
    if pointed == [last] and not text[last.end :].strip(" .*)]"):
        return _only(last.keys)
    stated = [m for m in letters if _is_stated(text, m)]
    if stated == [first] and "\n" not in text[: first.start] and not ends and not _CORRECTED.search(text):
        return _only(first.keys)  # the rest is about the other options
    alone = [m for m in heads if _BARE_LETTER.fullmatch(text[m.start : m.end + 9].partition("\n")[0])]
    if alone == [last] and "\n" not in text[last.start :]:
        return _only(last.keys)
    closed = re.match(r"[*)\]]*(?:[.。\n]|, ?(?:because|since|因为))", text[first.end :])
    return _only(first.keys) if heads == [first] and first.start <= 3 and closed else None


def _is_stated(text: str, mention: _Mention) -> bool:
    """Whether its sentence ends "... is (D)."."""
    before, after = _before(text, mention.start), text[mention.end :]
    return bool(re.search(rf"\bis{_LEAD}", before) and re.match(r"[*)\]]*(?:\.|\n)", after))


def _is_panel(option: str) -> bool:
    """Whether an option's text is a figure's label, such as "(c)": only its case tells it from a letter."""
    return bool(re.fullmatch(r"\([a-z]\)", option))


def _mentions(text: str, texts: dict[str, str]) -> list[_Mention]:
    """In order. A letter and the text after it are one mention, and so is a list such as "A, B or C"."""
    found = [*_letters(text, texts), *_texts(text, texts)]
    single: list[_Mention] = []
    for mention in sorted(found, key=lambda m: (m.start, -m.end, not m.by_letter)):
        last = single[-1] if single else None
        if last and mention.start < last.end:
            if (mention.start, mention.end) == (last.start, last.end) and not last.by_letter:
                last.keys |= mention.keys  # two options with one text
        elif last and _labels(text, last, mention):
            last.end = mention.end
        else:
            single.append(mention)
    joined: list[_Mention] = []
    for mention in single:
        if joined and _continues_list(text, joined[-1], mention):
            joined[-1].end = mention.end
            joined[-1].keys |= mention.keys
        else:
            joined.append(mention)
    return joined


def _continues_list(text: str, last: _Mention, mention: _Mention) -> bool:
    gap, after = text[last.end : mention.start], text[mention.end : mention.end + 9]
    nearby = "\n" not in gap and ". " not in gap and len(gap) < 30
    if not (nearby and last.by_letter == mention.by_letter and _JOINED.fullmatch(gap)):
        return False
    # In "B, A is wrong" and "not A, B" the comma separates two statements.
    new_subject = re.match(r"[*)]* ?(?:is|does|不|错|是|才|正确)", after)
    goes_on = re.match(r"[*)]*(?:,| n?or| and)", after)
    rejected = _REJECTED_BEFORE.search(_before(text, last.start))
    return gap.strip(" *()") != "," or not (new_subject or (rejected and not goes_on))


def _labels(text: str, letter: _Mention, following: _Mention) -> bool:
    adjacent = not text[letter.end : following.start].strip(' .:,、-*()[]"')
    return adjacent and letter.by_letter and not following.by_letter and letter.keys <= following.keys


def _letters(text: str, texts: dict[str, str]) -> Iterator[_Mention]:
    for key in filter(None, texts):
        # Not part of a word, of "T-shirt", "U.S.A." or "20 °C".
        alone = rf"(?<![{_WORD}°])(?<![{_WORD}]['.&-])(?i:{re.escape(key)})(?![{_WORD}]|['&-][a-z0-9]|\.\w\.)"
        for match in re.finditer(alone, text):
            if f"({match[0]})" in texts.values() and match[0] != key:
                continue
            before, after = _before(text, match.start()), text[match.end() : match.end() + _CONTEXT]
            if _is_letter(match[0], key, texts[key], before, after):
                yield _Mention(match.start(), match.end(), {key}, by_letter=True)


def _is_letter(written: str, key: str, option: str, before: str, after: str) -> bool:
    if re.search(r"(?:(?<![A-Za-z])[(\[]|\*)\Z", before) and re.match(r"[.:]?[)\]*]", after):
        return True
    called_option = bool(re.search(rf"(?i){_NOUN}{_DECOR}*\Z", before))
    cued = called_option or bool(_DECLARED_BEFORE.search(before))
    if written != key:  # a lower-case letter counts only where it cannot be a word
        return (cued or not before) and bool(re.match(r"[.)*\n\"]|\Z", after))
    if called_option or (option and re.match(rf"(?i)[.:)]? {re.escape(option[:40])}", after)):
        return True
    # "∠C" and "$E$" name a part of the figure, unless the options do too.
    names_a_part = _NAME_OF_A_PART.search(before) or after.startswith(" =")
    if names_a_part and not cued and option.rpartition(" ")[2] != key:
        return False
    if key in ("A", "I") and re.match(r" [\"*]*[0-9A-Za-z]", after):
        return key == "A" and bool(_AFTER_LETTER.match(after))
    return cued or bool(_BEFORE_LETTER.search(before) or _REJECTED_BEFORE.search(before))


def _texts(text: str, texts: dict[str, str]) -> Iterator[_Mention]:
    for key, value in texts.items():
        if len(value) == 1 and value.isascii() and value.isalpha():
            continue  # could not be told from an option's letter
        words = re.sub(r"(?i)^(?:the|an?) (?=\S\S)", "", value).split()
        if not words:
            continue
        left = rf"(?<![{_WORD}])(?<![{_WORD}]-)(?<!\d[.,:])" if words[0][0].isascii() else ""
        right = rf"(?![{_WORD}]|-[{_WORD}]|[.,:]\d)" if words[-1][-1].isascii() else ""
        if value.casefold() == "no":  # not the "no" of "no graph"
            right += r"(?! (?!because|it\b|the\b|is\b|or\b)[a-z])"
        article = r"(?:(?:the|an?) )?" if len(words) < len(value.split()) else ""
        pattern = left + article + r"\s".join(map(re.escape, words)) + right
        for match in re.finditer(pattern, text, 0 if _is_panel(value) else re.IGNORECASE):
            yield _Mention(match.start(), match.end(), {key}, by_letter=False)
