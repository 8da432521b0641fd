#!/usr/bin/env bash
# Post-trains SmolVLM-256M with OPD-V on the demo task, and exports it. Needs no GPU.
# SEED picks another run and OUT another folder; arguments go to the trainer. Run it again to resume.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
out=${OUT:-runs/quickstart}

echo "Expect about 20 minutes on two old cores, and less on newer ones. Each phase shows its time left."
bash tools/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

opdv data demo "$out/data"
torchrun --standalone --nproc-per-node 1 pretrain_opdv.py \
    --hf-model HuggingFaceTB/SmolVLM-256M-Instruct --max-pixels 262144 \
    --data-path "$out/data/train.jsonl" --valid-data-path "$out/data/test.jsonl" \
    --train-iters 6 --global-batch-size 3 --max-response-length 8 --lr 4e-5 --lr-warmup-iters 0 \
    --lr-decay-style linear --save "$out" --seed "${SEED:-1234}" "$@"
if [[ ! -e $out/finished ]]; then
    exit 1 # stopped early; the trainer has said how to resume
fi

rm -rf "$out/hf"
python tools/convert_megatron_to_hf.py --load "$out" --output "$out/hf"
python examples/quickstart_result.py "$out"
