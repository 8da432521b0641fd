#!/usr/bin/env bash
# Post-trains SmolVLM-256M with OPD-V on the demo task, and exports it. Needs no GPU.
# SEED picks another run and OUT another folder; arguments go to the trainer. Run it again to resume.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
out=${OUT:-runs/quickstart}

echo "Expect a few minutes on two recent cores, after the downloads. Each phase shows its time left."
# shellcheck source=examples/common.sh
source examples/common.sh "$@"

opdv data demo "$out/data"
head -n 50 "$out/data/test.jsonl" >"$out/data/held_out.jsonl"
train_and_export --hf-model HuggingFaceTB/SmolVLM-256M-Instruct --max-pixels 262144 \
    --data-path "$out/data/train.jsonl" --valid-data-path "$out/data/held_out.jsonl" \
    --train-iters 6 --global-batch-size 3 --max-response-length 8 --lr 4e-5 --lr-warmup-iters 0 \
    --lr-decay-style linear "$@"
