"""How near a response is to an open answer, by Levenshtein's edit distance: ANLS and character errors."""

from collections.abc import Iterable

from rapidfuzz.distance import Levenshtein

from megatron_opdv.scoring.text import answer_text, plain

ANLS_THRESHOLD = 0.5  # below this similarity, a response is another answer rather than a misreading


def anls(response: str, answers: Iterable[str]) -> float:
    """One row's part of DocVQA's Average Normalized Levenshtein Similarity, for its nearest answer."""
    said = _one_line(answer_text(response)).lower()
    best = max(Levenshtein.normalized_similarity(said, _one_line(answer).lower()) for answer in answers)
    return best if best >= ANLS_THRESHOLD else 0.0


def character_errors(response: str, answers: Iterable[str]) -> tuple[int, int]:
    """The edits, and the answer's length, for the answer with the lowest ratio of the two. Case counts."""
    said = _one_line(answer_text(response))
    counts = [(Levenshtein.distance(said, answer), max(1, len(answer))) for answer in map(_one_line, answers)]
    return min(counts, key=lambda count: count[0] / count[1])


def _one_line(text: str) -> str:
    return " ".join(plain(text).split())
