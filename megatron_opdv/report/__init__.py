"""The HTML pages: the report of a run, an evaluation and a diagnosis."""

from megatron_opdv.report.run import write_report

__all__ = ["write_report"]
