"""Words that keep a text from committing to an answer, in English and Chinese.

They only ever make a response unread. A word too many costs little; a word too few gives a wrong score.
"""

import re

# Denies its own clause.
NEGATION = re.compile(
    r"\b(?:not?|never|cannot|none|nobody|neither|nor|wrong|incorrect|false|mistake|unlikely|least|worst"
    r"|rul\w+ out|eliminat\w+|exclud\w+)\b|n't|[不没非错误难]|无法|排除",
    re.IGNORECASE,
)
# Makes its whole sentence a supposition, a question or someone else's view.
DOUBT = re.compile(
    r"\b(?:if|unless|whether|otherwise|suppos\w+|assum\w+|might|may|maybe|perhaps|could|would|doubt|tempt\w+"
    r"|example|form|format|initial\w*|at first)\b|\?|如果|假|是否|可能|吗",
    re.IGNORECASE,
)
# Takes back what came before it.
SECOND_THOUGHT = re.compile(
    r"\b(?:wait|hmm+|but|however|though|actually|instead|sorry|let me|correction)\b|等等|但",
    re.IGNORECASE,
)
