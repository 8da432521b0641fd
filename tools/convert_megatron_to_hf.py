"""The same as `opdv export`."""

import sys

from megatron_opdv.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
