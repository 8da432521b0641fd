"""How near a response is to an open answer, by Levenshtein's edit distance: ANLS and character errors.

An open answer is free text, not a choice among options. Of a response only `answer_text` is compared: what
follows any thinking, or its last tagged or boxed answer.
"""

from collections.abc import Iterable

from rapidfuzz.distance import Levenshtein

from megatron_opdv.scoring.text import answer_text, normalize

ANLS_THRESHOLD = 0.5  # below this similarity, a response is another answer rather than a misreading


def anls(response: str, answers: Iterable[str]) -> float:
    """Return one row's score in DocVQA's Average Normalized Levenshtein Similarity.

    That is the similarity, from 0 to 1, to the nearest of the accepted answers. Case does not count.
    """
    given = _one_line(answer_text(response)).lower()
    references = [_one_line(answer).lower() for answer in answers]
    best = max(Levenshtein.normalized_similarity(given, reference) for reference in references)
    return best if best >= ANLS_THRESHOLD else 0.0


def character_errors(response: str, answers: Iterable[str]) -> tuple[int, int]:
    """Count the edits that turn a response into an accepted answer. Case counts.

    Returns:
        The number of edits and the answer's length, for the answer with the lowest ratio of the two.
    """
    given = _one_line(answer_text(response))
    counts = []
    for answer in answers:
        reference = _one_line(answer)
        edits = Levenshtein.distance(given, reference)
        counts.append((edits, max(1, len(reference))))
    return min(counts, key=lambda count: count[0] / count[1])


def _one_line(text: str) -> str:
    return " ".join(normalize(text).split())
