"""Train: torchrun --nproc-per-node N pretrain_opdv.py --hf-model M --data-path FILE --save DIR"""

import sys

from megatron_opdv.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
