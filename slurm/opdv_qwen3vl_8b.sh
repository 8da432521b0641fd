#!/usr/bin/env bash
# OPD-V on Qwen3-VL-8B-Instruct: sbatch slurm/opdv_qwen3vl_8b.sh [TRAINER FLAGS]. See docs/guides/many-gpus.md.
#SBATCH --job-name=opdv_qwen3vl_8b
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

: "${HF_MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${TP:=2}"
RECIPE_FLAGS=(--vision-encoder trained --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather)
RECIPE_FLAGS+=(--recompute-as-needed --save-interval 10 --keep-checkpoints 2)

# sbatch runs a copy of this file, so ask Slurm where the original lies.
original=$(squeue --noheader --jobs "${SLURM_JOB_ID:?submit this file with sbatch}" --format %o)
for root in "${OPDV_ROOT:-}" "${original%%/slurm/opdv_*}" "$SLURM_SUBMIT_DIR"; do
    # shellcheck source=slurm/launch.sh
    if [[ -f $root/slurm/launch.sh ]]; then source "$root/slurm/launch.sh"; exit; fi
done
echo "error: set OPDV_ROOT to the Megatron-OPDV checkout" >&2
exit 2
