"""Scores models on benchmarks and data files, and diagnoses whether a data set's crops carry signal."""

from megatron_opdv.scoring.answers import is_correct
from megatron_opdv.scoring.choices import extract_choice

__all__ = ["extract_choice", "is_correct"]
