"""The HTML report of a run, and the warnings that it shares with the log."""

from megatron_opdv.report.page import write_report

__all__ = ["write_report"]
