"""Benchmarks, answer scoring and the attention ratio."""

from megatron_opdv.scoring.choices import extract_choice

__all__ = ["extract_choice"]
