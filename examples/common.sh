# shellcheck shell=bash
# What quickstart.sh and own_data.sh share. Both set `out` and then source this, with the user's flags.
while (($#)); do
    case $1 in
        --save=*) out=${1#*=} ;;
        --save) out=${2?needs a value} ;;
    esac
    shift
done
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/tools/setup.sh"
export PATH="$root/.venv/bin:$PATH"
# Or glibc hands each large tensor back to the kernel, which costs a CPU a tenth of its time.
export MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824

# Trains with the given flags, in bf16 where that is faster; then exports, and compares before and after.
train_and_export() {
    local precision=()
    if python -c 'import sys, megatron_opdv.gpu as gpu; sys.exit(not gpu.has_fast_bf16())'; then
        precision=(--bf16)
    fi
    opdv train "${precision[@]}" --save "${out:?}" --seed "${SEED:-1234}" "$@"
    if [[ ! -e $out/finished ]]; then
        exit 1 # stopped early; the trainer has said how to resume
    fi
    export_model
    python "$root/examples/result.py" "$out"
}

# Exports the last checkpoint to hf/, once. An earlier hf/ is moved aside, and the user's own files come along.
export_model() {
    local checkpoint earlier number=1
    checkpoint=$(cksum <"$out/iter_$(printf %07d "$(<"$out/latest_checkpointed_iteration.txt")")/opdv.json")
    if [[ -f $out/hf/config.json && $(cat "$out/.exported" 2>/dev/null) == "$checkpoint" ]]; then
        return
    fi
    rm -rf -- "$out/.hf.new"
    opdv export --load "$out" --output "$out/.hf.new" >/dev/null
    if [[ -e $out/hf ]]; then
        while earlier=$out/hf.earlier_$number && [[ -e $earlier ]]; do number=$((number + 1)); done
        mv -- "$out/hf" "$earlier"
        tar -C "$earlier" -c --exclude='./model*.safetensors*' . | tar -C "$out/.hf.new" -x --skip-old-files
        echo "The earlier export is now $earlier."
    fi
    mv -- "$out/.hf.new" "$out/hf"
    echo "$checkpoint" >"$out/.exported"
}
