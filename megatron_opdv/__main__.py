"""`torchrun -m megatron_opdv ARGS` trains."""

import sys

from megatron_opdv.cli import main

sys.exit(main(["train", *sys.argv[1:]]))
