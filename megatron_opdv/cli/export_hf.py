"""`opdv export`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.quiet import quiet_megatron


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="opdv export", description="Convert a checkpoint to a Hugging Face folder."
    )
    parser.add_argument("--load", required=True, type=Path, help="a run folder, or one of its iter_ folders")
    parser.add_argument("--output", required=True, type=Path, help="a new folder")
    parser.add_argument("--weights", choices=["student", "teacher"], default="student")
    parser.add_argument(
        "--dtype",
        choices=["auto", "source", "float32", "bfloat16"],
        default="auto",
        help="auto is float32 after float32 training, and else each tensor's type in the source",
    )
    parser.add_argument(
        "--source-image-limits", action="store_true", help="keep the source's pixel limits, not the run's"
    )
    parser.add_argument(
        "--adapter", action="store_true", help="of a LoRA run: a PEFT folder, not a merged model"
    )
    args = parser.parse_args(argv)
    quiet_megatron()
    from megatron_opdv.checkpoint.export import export
    from megatron_opdv.run.decline import refuse_worse_model

    refuse_worse_model(args.load)
    export(args.load, args.output, args.weights, args.dtype, args.source_image_limits, args.adapter)
    print(f"Wrote {args.output}.")
    if args.adapter:
        print(
            "Load the processor from there too. vLLM would take the base model's, so start it with the "
            f"command in {args.output / 'README.md'}, which has the run's pixel limits."
        )
