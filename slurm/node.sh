#!/usr/bin/env bash
# One node's part of a job that launch.sh starts: vLLM servers on its last GPUs, the trainer on the others.
# The arguments go to the trainer.
set -euo pipefail

say() { echo "[opdv $(date +%T) $SLURMD_NODENAME] $*"; }
fail() { echo "error: $SLURMD_NODENAME: $*" >&2; exit 2; }
joined() { local IFS=,; echo "$*"; }

read -ra addresses <<<"$NODE_ADDRESSES"
read -ra server_flags <<<"${SERVER_FLAGS:-}"
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
else
    mapfile -t gpus < <(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+$')
fi
if ((${#gpus[@]})); then
    : "${TRAINER_GPUS:=$((${#gpus[@]} - ROLLOUT_GPUS))}"
    ((TRAINER_GPUS > 0 && TRAINER_GPUS + ROLLOUT_GPUS <= ${#gpus[@]})) ||
        fail "${#gpus[@]} GPUs do not split into ROLLOUT_GPUS=$ROLLOUT_GPUS and TRAINER_GPUS=$TRAINER_GPUS"
elif [[ -z ${TRAINER_GPUS:-} ]]; then
    fail "the job has no GPU here. To run on CPUs, set TRAINER_GPUS to the number of processes."
fi
cpus=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
if ((cpus < TRAINER_GPUS + ROLLOUT_GPUS)); then
    say "warning: $((TRAINER_GPUS + ROLLOUT_GPUS)) processes share $cpus CPU(s), so GPUs will wait. Submit with --cpus-per-task."
fi
servers=$((ROLLOUT_GPUS / ROLLOUT_TP))
port() { echo $((PORT + 1 + $1 * servers + $2)); } # of node $1's server $2

# Keeps server $1 running. Each start has a process group of its own, because vLLM's workers can outlive
# their parent and hold on to the GPU.
keep_serving() {
    local log=slurm-$SLURM_JOB_ID-$SLURMD_NODENAME-server$1.log start group=
    trap '[[ -z $group ]] || kill -KILL -- "-$group" 2>/dev/null; exit' TERM
    for ((start = 0; start <= SERVER_RESTARTS; start++)); do
        CUDA_VISIBLE_DEVICES=$(joined "${gpus[@]:TRAINER_GPUS + $1 * ROLLOUT_TP:ROLLOUT_TP}") \
            setsid opdv serve --hf-model "$HF_MODEL" --host "${addresses[SLURM_NODEID]}" \
            --port "$(port "$SLURM_NODEID" "$1")" --tensor-parallel-size "$ROLLOUT_TP" \
            "${server_flags[@]}" >>"$log" 2>&1 &
        group=$!
        wait "$group" || true
        kill -KILL -- "-$group" 2>/dev/null || true
        say "server $1 ended. The last lines of $log:"
        tail -n 15 "$log"
        [[ -e $scratch/healthy ]] || break # one that never came up would only fail again
    done
}

scratch=$(mktemp -d)
children=()
# shellcheck disable=SC2317 # the trap calls it
clean_up() {
    kill "${children[@]}" 2>/dev/null || true
    wait
    rm -rf "$scratch"
}
trap clean_up EXIT
trap 'exit 143' TERM INT

urls=()
for ((index = 0; index < servers; index++)); do
    keep_serving "$index" &
    children+=($!)
    for node in "${!addresses[@]}"; do urls+=("http://${addresses[node]}:$(port "$node" "$index")"); done
done

flags=("$@")
if ((servers)); then
    flags=(--rollout-url "${urls[@]}" "$@")
    if ((OVERLAP)); then flags+=(--overlap-rollouts); fi
fi

# A wrong flag or row should not wait for the servers to load.
if ((SLURM_NODEID == 0)); then
    opdv train "${flags[@]}" --dry-run --world-size $((${#addresses[@]} * TRAINER_GPUS))
fi

for url in "${urls[@]}"; do
    until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$url/health"; do
        (($? != 127)) || fail "curl is needed to wait for the servers"
        for child in "${children[@]}"; do kill -0 "$child" 2>/dev/null || fail "a server could not start"; done
        ((SECONDS < SERVER_START_SECONDS)) || fail "$url is not up after $SECONDS s (SERVER_START_SECONDS)"
        sleep 1
    done
done
touch "$scratch/healthy"

say "starting the trainer; servers: ${urls[*]:-none}"
CUDA_VISIBLE_DEVICES=$(joined "${gpus[@]:0:TRAINER_GPUS}") \
    torchrun --nnodes "${#addresses[@]}" --node-rank "$SLURM_NODEID" --nproc-per-node "$TRAINER_GPUS" \
    --master-addr "${addresses[0]}" --master-port "$PORT" -m -- megatron_opdv "${flags[@]}" &
children+=($!)
wait $!
