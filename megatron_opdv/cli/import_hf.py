"""`opdv import`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_opdv.quiet import quiet_megatron


def main(argv: Sequence[str]) -> None:
    """Import the model that `argv` names."""
    parser = argparse.ArgumentParser(
        prog="opdv import",
        description="Convert a Hugging Face model to a Megatron checkpoint. Training does not need this.",
    )
    parser.add_argument("--hf-model", required=True, help="a hub name or folder")
    parser.add_argument("--save", required=True, type=Path, help="a new folder")
    args = parser.parse_args(argv)
    quiet_megatron()
    from megatron_opdv.checkpoint.import_hf import import_model

    import_model(args.hf_model, args.save)
    print(f"Wrote {args.save}. Train from it with --load.")
