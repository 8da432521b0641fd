"""`opdv predict`."""

import argparse
import json
from collections.abc import Sequence

from megatron_opdv.api.predicting import PredictOptions, stream_predictions
from megatron_opdv.config.flags import add_flags, flags_of


def main(argv: Sequence[str]) -> None:
    """Print a line of JSON for each image that `argv` names."""
    parser = argparse.ArgumentParser(
        prog="opdv predict",
        usage="%(prog)s --hf-model MODEL IMAGE... [--prompt TEXT] [...]",
        description="Answer one prompt on each image, and print a line of JSON for each.",
    )
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, PDFs, or folders of them")
    add_flags(parser, flags_of(PredictOptions).values())
    args = parser.parse_intermixed_args(argv)

    for result in stream_predictions(**vars(args)):
        print(json.dumps(result), flush=True)
