"""`opdv eval`: score models on benchmarks, or on data files.

A response is "unread" if the scoring rule finds no single clear answer in it.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.cli.model_flags import add_model_flags, given_fields
from megatron_opdv.config.flags import given_in
from megatron_opdv.config.servers import add_server_arguments, server_options
from megatron_opdv.evaluation.benchmark_formats import BENCHMARKS, PROMPT_STYLES
from megatron_opdv.evaluation.comparison import compare_models
from megatron_opdv.evaluation.options import EvalOptions
from megatron_opdv.evaluation.results import Comparison
from megatron_opdv.evaluation.tables import format_results
from megatron_opdv.report.evaluation import write_evaluation

_UNREAD_PRINTED = 3  # responses of each model
_UNREAD_CHARACTERS = 120  # from the end of each


def main(argv: Sequence[str]) -> None:
    """Score the models that `argv` names, print the tables, and write their page."""
    options = parse(argv)
    comparison = compare_models(options)
    _print_unread(comparison, options.output)
    print(f"\n{format_results(comparison.summary)}")
    page = options.output / "results.html"
    write_evaluation(comparison, page)
    print(f"\nThe page is {page}; results.json and the responses are beside it.")


def parse(argv: Sequence[str]) -> EvalOptions:
    """Turn the command's arguments into checked options."""
    parser = argparse.ArgumentParser(
        prog="opdv eval", description="Score models. Every response is kept, and the same command resumes."
    )
    parser.add_argument(
        "--hf-model",
        required=True,
        nargs="+",
        action="extend",
        metavar="MODEL",
        help="hub names, model folders or run folders; each is compared with the first",
    )
    parser.add_argument(
        "--benchmark",
        nargs="+",
        action="extend",
        metavar="NAME[=COPY]",
        help=f"of {', '.join(BENCHMARKS)} (default: all but mmstar, unless --data-path is given)",
    )
    parser.add_argument(
        "--data-path",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files, folders or patterns of rows with answers",
    )
    parser.add_argument(
        "--split", metavar="95,5", help="score only the rows that training holds out with this flag"
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help=f"default: {EvalOptions.output}")
    parser.add_argument("--limit", type=int, metavar="N", help="a fixed sample of N questions a set")
    parser.add_argument(
        "--prompts",
        choices=PROMPT_STYLES,
        help="each benchmark's own (default), or those of the OPD-V paper's code",
    )
    parser.add_argument(
        "--judge-url", metavar="URL", help="an OpenAI-compatible API, for what the rule cannot read"
    )
    parser.add_argument("--judge-model", metavar="NAME", help="its model; the key is read from JUDGE_API_KEY")
    parser.add_argument(
        "--load-in-4bit",
        action="store_true",
        help="hold each model's blocks in 4 bits, with a run's adapters on them, as the trainer's flag does",
    )
    add_model_flags(parser)
    add_server_arguments(parser)
    args = parser.parse_args(argv)
    return EvalOptions(servers=server_options(given_in(args)), **given_fields(EvalOptions, args))


def _print_unread(comparison: Comparison, output: Path) -> None:
    """Print how many of each model's responses gave no single clear answer, and the first few of them."""
    for name, records in comparison.unread.items():
        if not records:
            continue
        path = output / comparison.summary["models"][name]["folder"] / "unread.json"
        print(f"{name}: {len(records)} unread, counted as wrong; all are in {path}")
        for record in records[:_UNREAD_PRINTED]:
            print(f"  {record['set']}, row {record['row']}: {record['response'][-_UNREAD_CHARACTERS:]!r}")
