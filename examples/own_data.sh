#!/usr/bin/env bash
# Post-trains SmolVLM-256M on your own images, with no answers, and exports it. Needs no GPU.
# Usage: bash examples/own_data.sh SOURCE [flags]
# SOURCE is a folder with train.jsonl and test.jsonl, or whatever `opdv data make` takes. That command gets
# --images, --question, --held-out and --regions; the other flags go to the trainer.
# SEED picks another run and OUT another folder. Run it again to resume.
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }

[[ $# -gt 0 && $1 != -* ]] || fail "usage: bash examples/own_data.sh SOURCE [flags]"
data=$1 making=() labelling=() flags=()
shift
while (($#)); do
    case $1 in
        --images=* | --question=* | --held-out=* | --regions=* | --hf-model=* | --max-pixels=*)
            set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
        --images | --question | --held-out | --regions) making+=("$1=${2?needs a value}"); shift ;;
        --hf-model | --max-pixels) labelling+=("$1=${2?needs a value}"); flags+=("$1=$2"); shift ;;
        *) flags+=("$1") ;;
    esac
    shift
done

[[ -e $data ]] || fail "$data has no train.jsonl, annotations or images: it does not exist"
if [[ -f $data/train.jsonl || -f $data/test.jsonl ]]; then
    for name in train test; do
        [[ -f $data/$name.jsonl ]] || fail "$data has no $name.jsonl. It needs train.jsonl, and test.jsonl with answers."
    done
    ((${#making[@]} == 0)) || fail "${making[0]%%=*} has no effect, as $data holds rows already"
fi
out=${OUT:-runs/own_data}
# shellcheck source=examples/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh" "${flags[@]}"
recipe=$root/megatron_opdv/tuning/recipe.yaml
if [[ " ${flags[*]} " == *" --method"[\ =]* && " ${flags[*]} " != *[\ =]seq-kd\ * ]]; then
    recipe=$root/megatron_opdv/bench/methods.yaml
    [[ " ${flags[*]} " == *[\ =]sft\ * ]] || flags=(--rollouts-per-prompt 4 "${flags[@]}") # sft draws none
fi

if [[ ! -f $data/train.jsonl ]]; then
    # Where there are no labels, the model that will train writes the questions and the answers.
    mapfile -t model < <(sed -n 's/^\(hf-model\|max-pixels\): /--\1=/p' "$recipe")
    opdv data make "$data" --output "$out/data" --keep-labels "${model[@]}" "${labelling[@]}" "${making[@]}"
    data=$out/data
fi

# The trainer checks every row of both files, under the flags that it will train with, before weights load.
[[ " ${flags[*]} " != *" --lora-"* ]] || flags=(--lr 5e-4 "${flags[@]}") # adapters want a higher rate
train_and_export --config "$recipe" --data-path "$data/train.jsonl" --valid-data-path "$data/test.jsonl" "${flags[@]}"
