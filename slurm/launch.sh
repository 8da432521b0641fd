# shellcheck shell=bash
# The part that all recipes share; each ends by sourcing it. docs/guides/many-gpus.md lists the settings.
# It starts node.sh on every node, and requeues the job when the time limit comes before the last step.
set -euo pipefail

say() { echo "[opdv $(date +%T)] $*"; }
fail() { echo "error: $*" >&2; exit 2; }

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit the recipe with sbatch"
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)

# The servers and this script need three of the trainer's flags too.
extra=() data=(${DATA_PATH:+"$DATA_PATH"})
while (($#)); do
    case $1 in
        --hf-model=* | --data-path=* | --save=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
        --hf-model) HF_MODEL=${2:?needs a value}; shift ;;
        --data-path)
            data=("${2:?needs a value}"); shift
            while [[ ${2:--} != -* ]]; do data+=("$2"); shift; done ;;
        --config | --config=*) fail "a recipe's own flags would win over --config; give the flags themselves" ;;
        --save) SAVE=${2:?needs a value}; shift ;;
        *) extra+=("$1") ;;
    esac
    shift
done

# The trainer then starts the servers itself, on all the GPUs.
colocated=
if [[ " ${extra[*]} " == *" --colocate-rollouts "* ]]; then
    colocated=1
    [[ ${ROLLOUT_GPUS:=0} == 0 ]] || fail "ROLLOUT_GPUS has no effect with --colocate-rollouts"
    [[ -z ${SERVER_FLAGS:-} ]] || extra+=(--vllm-flags="$SERVER_FLAGS")
elif [[ " ${extra[*]} " =~ .*" --lora-rank"[\ =]([0-9]+)" " ]]; then
    export SERVER_FLAGS="--lora-rank ${BASH_REMATCH[1]} ${SERVER_FLAGS:-}"
fi

: "${SAVE:=runs/$SLURM_JOB_NAME}" "${TP:=1}" "${PP:=1}" "${DTYPE:=bf16}" "${OVERLAP:=1}" "${ASYNC_SAVE:=1}"
: "${ROLLOUT_GPUS:=2}" "${ROLLOUT_TP:=1}" "${SERVER_START_SECONDS:=1800}" "${SERVER_RESTARTS:=3}"
: "${STOP_SECONDS:=720}" "${MAX_REQUEUES:=20}" "${PORT:=$((20000 + SLURM_JOB_ID % 600 * 20))}"
for name in TP PP ROLLOUT_TP SERVER_START_SECONDS STOP_SECONDS PORT; do
    [[ ${!name} =~ ^[1-9][0-9]*$ ]] || fail "$name must be a whole number above 0, not '${!name}'"
done
for name in ROLLOUT_GPUS SERVER_RESTARTS MAX_REQUEUES; do
    [[ ${!name} =~ ^(0|[1-9][0-9]*)$ ]] || fail "$name must be a whole number, not '${!name}'"
done
[[ $DTYPE =~ ^(bf16|fp32)$ ]] || fail "DTYPE must be bf16 or fp32, not '$DTYPE'"
for name in OVERLAP ASYNC_SAVE; do
    [[ ${!name} =~ ^[01]$ ]] || fail "$name must be 0 or 1, not '${!name}'"
done
((ROLLOUT_GPUS % ROLLOUT_TP == 0)) || fail "ROLLOUT_TP ($ROLLOUT_TP) must divide ROLLOUT_GPUS ($ROLLOUT_GPUS)"
for word in "${data[@]}"; do # a path, a weight or a pattern
    [[ -e $word || $word =~ ^[0-9.e-]+$|[*?[] ]] || fail "the data file $word does not exist"
done

# One task a node, with all of the node's share of the job.
# Slurm would bind that task, and so every rank and server under it, to as little as one core.
step=(srun --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 --export=ALL)
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then step+=(--cpus-per-task="$SLURM_CPUS_PER_TASK"); fi
if [[ -n ${CONTAINER:-} ]]; then
    # Pyxis and Apptainer part mounts at commas and colons, so a path cannot hold one.
    for path in "$root" "$PWD"; do
        [[ $path != *[,:]* ]] || fail "a container cannot mount $path, as it has a comma or a colon; rename it"
    done
    IFS=, read -ra listed <<<"${CONTAINER_MOUNTS:-}"
    for path in "${listed[@]}"; do
        [[ $path == [/.]* ]] || fail "CONTAINER_MOUNTS: '$path' is no path. Commas part the mounts, so no path can have one"
    done
fi

# A second job on the folder must touch nothing. Status 75 is a lock that is held, not a file system without locks.
mkdir -p -- "$SAVE" || fail "cannot make $SAVE"
exec 8>>"$SAVE/.job.lock"
flock -n -E 75 8 && { [[ ! -e $SAVE/.lock ]] || flock -n -E 75 "$SAVE/.lock" true; } && held=0 || held=$?
((held != 75)) || fail "another job is running in $SAVE. End it, or choose another --save."

mounts=$root:$root${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
[[ $(pwd -P) == "$root" ]] || mounts+=,$PWD:$PWD
inside=()
case ${CONTAINER:-} in
    "")
        if [[ -w $root ]]; then # jobs that start together take turns, and the first one sets up
            exec 9>>"$root/.setup.lock"
            flock 9 || true
        fi
        [[ -x $root/.venv/bin/opdv ]] || command -v opdv >/dev/null || bash "$root/tools/setup.sh"
        export PATH=$root/.venv/bin:$PATH
        # Without these a GPU would train, but slowly, and nobody would be told.
        if [[ -n ${SLURM_JOB_GPUS:-}${SLURM_GPUS_ON_NODE:-} ]]; then
            setup_gpu=(env PYTHON="$(dirname "$(command -v opdv)")/python" bash "$root/tools/setup_gpu.sh")
            needs=()
            [[ ${OPDV_KERNELS:-} == 0 ]] || needs+=(nvcc)
            [[ ${OPDV_FLA:-} == 0 ]] || needs+=("${RECIPE_NEEDS[@]}")
            if ((${#needs[@]})); then "${setup_gpu[@]}" "${needs[@]}"; fi
            # Transformer Engine is optional, and a requeued job does not try its long build again.
            if ! [[ " ${extra[*]} " =~ " --transformer-impl"[\ =]"local "|" --lora-" ]] &&
                ((${SLURM_RESTART_COUNT:-0} == 0)); then
                "${setup_gpu[@]}" te || say "going on with Megatron's local layers, without Transformer Engine"
            fi
        fi
        if ((ROLLOUT_GPUS || colocated)) && [[ -z ${OPDV_VLLM:-} ]] && ! command -v vllm >/dev/null; then
            [[ -x $root/.venv-vllm-cuda/bin/vllm ]] || bash "$root/tools/setup_vllm.sh"
            export OPDV_VLLM=$root/.venv-vllm-cuda
        fi
        exec 9>&-
        ;;
    *.sif) inside=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$CONTAINER") ;;
    *) step+=(--container-image="$CONTAINER" --container-mounts="$mounts" --container-workdir="$PWD") ;;
esac

# The recipe's --signal comes some minutes before the time limit. Torchrun would kill its workers on a
# signal, so the trainer is told by a file.
rm -f -- "$SAVE/stop"
deadline=
on_time_limit() {
    say "the time limit is near: asking the trainer to save and stop"
    deadline=$((SECONDS + STOP_SECONDS))
    mkdir -p -- "$SAVE" && touch -- "$SAVE/stop"
}
trap on_time_limit USR1

# Runs a command on the first $1 nodes and sets `status`. In the background, so that the trap can run.
run() {
    "${step[@]}" --nodes="$1" --ntasks="$1" "${inside[@]}" "${@:2}" &
    local child=$!
    while kill -0 "$child" 2>/dev/null; do
        if [[ -n $deadline ]] && ((SECONDS > deadline)); then
            say "no step ended in $STOP_SECONDS s: the run will go on from its last checkpoint"
            kill "$child"
            wait "$child" || true
            status=0
            return
        fi
        sleep 1
    done
    status=0
    wait "$child" || status=$?
}

status=0
if ((${#data[@]} == 0)); then
    data=(runs/data/vision-opd-6k/train.jsonl)
    run 1 opdv data fetch "${data[0]%/*}"
fi

flags=(--hf-model "$HF_MODEL" --data-path "${data[@]}" --save "$SAVE")
flags+=(--tensor-model-parallel-size "$TP" --pipeline-model-parallel-size "$PP")
if ((TP > 1)); then flags+=(--sequence-parallel); fi
if [[ $DTYPE == bf16 ]]; then flags+=(--bf16); fi
if ((ASYNC_SAVE)); then flags+=(--async-save); fi

# Addresses as Slurm knows them, since a node's name need not resolve. One node needs only loopback.
addresses=(127.0.0.1)
if ((SLURM_JOB_NUM_NODES > 1)); then
    addresses=()
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        addresses+=("$(scontrol show node "$node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')")
    done
fi
export NODE_ADDRESSES=${addresses[*]} HF_MODEL SAVE PORT OVERLAP
export ROLLOUT_GPUS ROLLOUT_TP SERVER_START_SECONDS SERVER_RESTARTS

if ((status == 0)) && [[ -z $deadline ]]; then
    say "job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)): $HF_MODEL into $SAVE"
    run "$SLURM_JOB_NUM_NODES" bash "$root/slurm/node.sh" "${flags[@]}" "${RECIPE_FLAGS[@]}" "${extra[@]}"
fi

if ((status)); then
    say "failed with status $status; submit the same command again to resume"
    exit "$status"
elif [[ -e $SAVE/finished ]]; then
    say "finished: $SAVE"
elif [[ -z $deadline ]]; then
    say "stopped on request; submit the same command again to resume"
elif ((${SLURM_RESTART_COUNT:-0} >= MAX_REQUEUES)); then
    say "requeued $MAX_REQUEUES times (MAX_REQUEUES); submit the same command again to resume"
    exit 1
else
    say "requeueing"
    scontrol requeue "$SLURM_JOB_ID"
fi
