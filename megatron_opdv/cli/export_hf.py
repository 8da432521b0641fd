"""`opdv export`."""

import argparse
from collections.abc import Sequence

from megatron_opdv.api.exporting import ExportOptions, export
from megatron_opdv.config.flags import add_flags, flags_of


def main(argv: Sequence[str]) -> None:
    """Export the checkpoint that `argv` names."""
    parser = argparse.ArgumentParser(
        prog="opdv export",
        usage="%(prog)s --load RUN --output DIR [...]",
        description="Convert a checkpoint to a Hugging Face folder.",
    )
    add_flags(parser, flags_of(ExportOptions).values())
    args = parser.parse_args(argv)

    folder = export(**vars(args))
    print(f"Wrote {folder}.")
    if args.adapter:
        print(
            "Load the processor from there too. vLLM would take the base model's, so start it with the "
            f"command in {folder / 'README.md'}, which has the run's pixel limits."
        )
