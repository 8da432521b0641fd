"""Words that keep a text from committing to an answer, in English and Chinese.

They only ever make a response "unread": no answer is taken from it. So a word too many costs little, and a
word too few gives a wrong score.
"""

import re

# Denies its own clause: "It is not B", "B can be ruled out".
NEGATION = re.compile(
    r"""
      \b(?: not? | never | cannot | none | nobody | neither | nor
          | wrong | incorrect | false | mistake | unlikely | least | worst
          | rul\w+[ ]out | eliminat\w+ | exclud\w+ )\b
    | n't
    | [不没非错误难] | 无法 | 排除
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Makes its whole sentence a supposition, a question or someone else's view: "If it is red, the answer is A".
DOUBT = re.compile(
    r"""
      \b(?: if | unless | whether | otherwise | suppos\w+ | assum\w+
          | might | may | maybe | perhaps | could | would | doubt | tempt\w+
          | example | form | format | initial\w* | at[ ]first )\b
    | \?
    | 如果 | 假 | 是否 | 可能 | 吗
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Takes back what came before it: "A. Wait, let me look again."
SECOND_THOUGHT = re.compile(
    r"""
      \b(?: wait | hmm+ | but | however | though | actually | instead | sorry | let[ ]me | correction )\b
    | 等等 | 但
    """,
    re.VERBOSE | re.IGNORECASE,
)
