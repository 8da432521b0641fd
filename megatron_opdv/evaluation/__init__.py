"""Benchmarks, answer scoring and the attention ratio."""

from megatron_opdv.evaluation.choices import extract_choice

__all__ = ["extract_choice"]
