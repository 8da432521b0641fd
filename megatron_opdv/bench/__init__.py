"""Benchmarks of speed and memory, each beside a baseline in one run."""
