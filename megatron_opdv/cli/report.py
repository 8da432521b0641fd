"""`opdv report`: the HTML page of one or more runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.errors import UserError


def main(argv: Sequence[str]) -> None:
    """Write the report of the runs that `argv` names, and print its path."""
    parser = argparse.ArgumentParser(prog="opdv report", description="Write one self-contained HTML file.")
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="run folders; they may still be running"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: RUN/report.html, or comparison.html for several"
    )
    args = parser.parse_args(argv)
    default_output = args.runs[0] / "report.html" if len(args.runs) == 1 else Path("comparison.html")
    output = args.output or default_output
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {output} must be a file name that ends in .html")

    from megatron_opdv.report import write_report

    write_report(args.runs, output)
    print(output)
