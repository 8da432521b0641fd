# shellcheck shell=bash
# What quickstart.sh and own_data.sh share. Both set `out` and then source this.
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
    rm -rf -- "$out/hf"
    opdv export --load "$out" --output "$out/hf"
    python "$root/examples/result.py" "$out"
}
