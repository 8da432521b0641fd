"""`opdv eval`: score models on benchmarks, or on data files."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_opdv.cli.model_flags import add_model_flags, options_from
from megatron_opdv.config.flags import given_in, positive_int
from megatron_opdv.config.servers import add_server_arguments, server_options
from megatron_opdv.config.settings import split_shares
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.benchmarks import BENCHMARKS, PAPER_BENCHMARKS
from megatron_opdv.evaluation.comparison import EvalOptions, compare_models
from megatron_opdv.evaluation.judge import Judge
from megatron_opdv.evaluation.loading import is_run, run_settings
from megatron_opdv.evaluation.results import format_results
from megatron_opdv.report.evaluation import write_evaluation


def parse(argv: Sequence[str]) -> EvalOptions:
    parser = argparse.ArgumentParser(
        prog="opdv eval", description="Score models. Every response is kept, and the same command resumes."
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--hf-model",
        required=True,
        metavar="MODEL",
        **many,
        help="hub names, model folders or run folders; each is compared with the first",
    )
    parser.add_argument(
        "--benchmark",
        metavar="NAME[=COPY]",
        **many,
        help=f"of {', '.join(BENCHMARKS)} (default: all but mmstar, unless --data-path is given)",
    )
    parser.add_argument(
        "--data-path",
        type=Path,
        metavar="FILE",
        **many,
        help="files, folders or patterns of rows with answers",
    )
    parser.add_argument(
        "--split", metavar="95,5", help="score only the rows that training holds out with this flag"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("runs/eval"), metavar="DIR", help="default: runs/eval"
    )
    parser.add_argument("--limit", type=positive_int, metavar="N", help="a fixed sample of N questions a set")
    parser.add_argument(
        "--prompts",
        choices=("authors", "paper"),
        default="authors",
        help="each benchmark's own (default), or those of the OPD-V paper's code",
    )
    parser.add_argument(
        "--judge-url", metavar="URL", help="an OpenAI-compatible API, for what the rule cannot read"
    )
    parser.add_argument("--judge-model", metavar="NAME", help="its model; the key is read from JUDGE_API_KEY")
    add_model_flags(parser)
    add_server_arguments(parser)
    args = parser.parse_args(argv)
    args.servers = server_options(given_in(args))
    args.runs = [name for name in args.hf_model if is_run(name)]
    mistakes = {
        "--judge-url and --judge-model go together": bool(args.judge_url) != bool(args.judge_model),
        "--weights has no effect, as no --hf-model is a run folder": args.weights and not args.runs,
        "--split needs --data-path, and a held-out share above 0": args.split is not None
        and not (args.data_path and split_shares(args.split)[1]),
        "--hf-model names a model twice": len(set(args.hf_model)) < len(args.hf_model),
    }
    for mistake in filter(mistakes.get, mistakes):
        raise UserError(mistake)
    args.judge, args.benchmarks = Judge(args.judge_url, args.judge_model) if args.judge_url else None, {}
    for entry in args.benchmark or ([] if args.data_path else PAPER_BENCHMARKS):
        name, _, copy = entry.partition("=")
        if name not in BENCHMARKS:
            raise UserError(
                f"--benchmark {name} is unknown. Choose from {', '.join(BENCHMARKS)}, or use --data-path."
            )
        if name in args.benchmarks:
            raise UserError(f"--benchmark names {name} twice")
        args.benchmarks[name] = Path(copy).expanduser() if copy else None
    # All models answer the same rows, so they are read as the first run read its own.
    return options_from(EvalOptions, args, run_settings(args.runs[0]) if args.runs else {})


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    comparison, page = compare_models(options), options.output / "results.html"
    summary, unread = comparison.summary, comparison.unread
    for name in filter(unread.get, unread):
        path = options.output / summary["models"][name]["folder"] / "unread.json"
        print(f"{name}: {len(unread[name])} unread, counted as wrong; all are in {path}")
        for record in unread[name][:3]:
            print(f"  {record['set']}, row {record['row']}: {record['response'][-120:]!r}")
    print(f"\n{format_results(summary)}")
    write_evaluation(comparison, page)
    print(f"\nThe page is {page}; results.json and the responses are beside it.")
