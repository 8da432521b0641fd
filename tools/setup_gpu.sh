#!/usr/bin/env bash
# Adds what makes a GPU fast to the trainer's environment, .venv/ by default: Transformer Engine,
# flash-linear-attention and the compiler of our kernels. It installs only what is missing.
# Usage: tools/setup_gpu.sh [te] [fla] [nvcc]; with none named, all three. PYTHON names another environment.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
[[ -n ${PYTHON:-} ]] || bash "$root/tools/setup.sh"
python=${PYTHON:-$root/.venv/bin/python}
(($#)) || set -- te fla nvcc

fail() { echo "error: $*" >&2; exit 2; }
ask() { "$python" -W ignore -c "$1"; }
has() {
    case $1 in
        te) # Only its core can load on a login node with no driver.
            ask 'import importlib.metadata as m, torch, transformer_engine.common
if torch.cuda.is_available(): import transformer_engine.pytorch
else: m.version("transformer_engine_torch")' ;;
        fla) ask 'import fla.ops.gated_delta_rule
from importlib.metadata import version; from packaging.version import Version
assert Version(version("fla-core")) >= Version("0.6.1")' ;;
        nvcc) ask 'from megatron_opdv.loss.build import find_library; find_library()' ;;
        *) fail "$1 is none of te, fla and nvcc" ;;
    esac 2>/dev/null
}
# Holds torch, against which everything else is built.
install() {
    "$python" -m pip install --quiet --disable-pip-version-check "$@" \
        "$(ask 'from importlib.metadata import version; print("torch==" + version("torch"))')"
}
compiler() {
    ask 'import sys; from megatron_opdv.loss.build import find_nvcc; sys.exit(not find_nvcc())' ||
        install "cuda-toolkit[nvcc,cccl,cudart]==$(ask 'import torch; print(torch.version.cuda)').*"
}
remove_te() {
    "$python" -m pip uninstall --quiet --yes transformer-engine{,-cu12,-cu13,-torch} 2>/dev/null || true
}
# From 2.13 on, its core needs a later cuBLAS than torch may hold. So the core is tried before the long build.
install_te_core() {
    local cuda release
    cuda=$(ask 'import torch; print(torch.version.cuda.partition(".")[0])')
    for release in "" "==2.12.0"; do
        remove_te
        install "transformer-engine[core-cu$cuda]$release" || continue
        if ask 'import torch, transformer_engine.common' 2>/dev/null; then return; fi
    done
    return 1
}
# The nvcc on PATH may be a link or a script, so ask it where its toolkit lies.
cuda_home() {
    "$(ask 'from megatron_opdv.loss.build import find_nvcc; print(find_nvcc())')" --dryrun -c none.cu 2>&1 |
        sed -n 's/^#\$ TOP=//p' | head -n 1
}
build_te() {
    local release
    release=$(ask 'from importlib.metadata import version; print(version("transformer_engine"))')
    compiler && install ninja wheel 'nvidia-cudnn-frontend>=1.29' &&
        CUDA_HOME=$(cuda_home) \
        CPATH=$(ask 'import nvidia, glob; print(":".join(glob.glob(nvidia.__path__[0] + "/*/include")))') \
            install --no-build-isolation "transformer-engine-torch==$release"
}
add() {
    case $1 in
        fla) install 'flash-linear-attention>=0.6.1' ;;
        nvcc) compiler ;;
        te) install_te_core && build_te ;;
    esac
}

declare -A without=(
    [te]="Transformer Engine, whose build needs g++ and the network. Without it, training uses Megatron's local layers"
    [fla]="flash-linear-attention. To train Qwen3.5 without it, far more slowly, set OPDV_FLA=0"
    [nvcc]="nvcc, or it cannot build the loss's kernels: see \`opdv doctor\`. To train without them, set OPDV_KERNELS=0"
)
missing=()
for part; do
    has "$part" && continue
    if [[ $part == te ]]; then
        echo "Installing Transformer Engine, which can take a quarter of an hour to compile."
        trap remove_te EXIT # half of it would break every import of Megatron
    else
        echo "Installing $part."
    fi
    if ! { add "$part" && has "$part"; }; then
        missing+=("could not install ${without[$part]}.")
        [[ $part != te ]] || remove_te
    fi
    trap - EXIT
done
((${#missing[@]} == 0)) ||
    fail "${missing[*]} Or run tools/setup_gpu.sh on a login node, or use a container (docs/guides/many-gpus.md)."
