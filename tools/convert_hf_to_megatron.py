"""The same as `opdv import`."""

import sys

from megatron_opdv.cli import main

if __name__ == "__main__":
    sys.exit(main(["import", *sys.argv[1:]]))
