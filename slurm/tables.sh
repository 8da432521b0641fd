#!/usr/bin/env bash
# Submits a job for each row of the paper's method and ablation tables. Run it again to resume them.
# Usage: [RUNS="opd-v grpo"] [TABLES=runs/tables] slurm/tables.sh RECIPE [TRAINER FLAGS]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
rows=$root/megatron_opdv/bench/tables.txt
fail() { echo "error: $*" >&2; exit 2; }

[[ -f ${1:-} ]] || fail "name a recipe first, such as $root/slurm/opdv_qwen35_4b.sh"
[[ -n ${DATA_PATH:-} || " $* " == *" --data-path"[\ =]* ]] ||
    fail "set DATA_PATH, or each job would fetch the data. See 'opdv data fetch'."
known=$(cut -d' ' -f1 "$rows")
for name in ${RUNS:-}; do
    grep -qxF -- "$name" <<<"$known" || fail "RUNS: $name is not one of ${known//$'\n'/ }"
done

folders=()
while read -ra row; do
    name=${row[0]}
    [[ " ${RUNS:-$name} " == *" $name "* ]] || continue
    folders+=("${TABLES:-runs/tables}/$name")
    [[ ! -e ${folders[-1]}/finished ]] || continue
    servers=()
    [[ $name != sft ]] || servers=(ROLLOUT_GPUS=0) # it samples nothing
    env "${servers[@]}" sbatch --job-name "$name" "$@" "${row[@]:1}" --save "${folders[-1]}" </dev/null
done <"$rows"
echo "When they have finished, this prints the table: opdv eval --hf-model BASE_MODEL ${folders[*]@Q}"
