#!/usr/bin/env bash
# Post-trains SmolVLM-256M with OPD-V on your own rows, and exports it. Needs no GPU.
# Usage: bash examples/own_data.sh DIR [trainer flags], where DIR has train.jsonl and test.jsonl.
# SEED picks another run and OUT another folder. Run it again to resume.
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }

[[ $# -gt 0 && $1 != -* ]] || fail "usage: bash examples/own_data.sh DIR [trainer flags]"
data=$1
shift
for name in train test; do
    [[ -f $data/$name.jsonl ]] || fail "$data has no $name.jsonl. It needs train.jsonl, and test.jsonl with answers."
done
out=${OUT:-runs/own_data}
# shellcheck source=examples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# The trainer checks every row of both files, under the flags that it will train with, before weights load.
read -rd '' -a recipe <"$root/megatron_opdv/bench/own_data.txt" || true
[[ " $* " == *[\ =]sft\ * ]] || recipe+=(--rollouts-per-prompt 4) # sft draws none
[[ " $* " != *" --lora-"* ]] || recipe+=(--lr 5e-4)                 # adapters want ten times the rate
train_and_export "${recipe[@]}" --data-path "$data/train.jsonl" --valid-data-path "$data/test.jsonl" "$@"
