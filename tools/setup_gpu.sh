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
        te) # it cannot load on a login node with no driver
            ask 'import importlib.metadata as m, torch; m.version("transformer_engine")
if torch.cuda.is_available(): import transformer_engine.pytorch' ;;
        fla) ask 'import fla.ops.gated_delta_rule' ;;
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
add() {
    case $1 in
        fla) install 'flash-linear-attention>=0.5.1' ;;
        nvcc) compiler ;;
        te)
            compiler && install ninja wheel 'nvidia-cudnn-frontend>=1.29' &&
                CUDA_HOME=$(ask 'from megatron_opdv.loss.build import find_nvcc; print(find_nvcc()[:-9])') \
                CPATH=$(ask 'import nvidia, glob; print(":".join(glob.glob(nvidia.__path__[0] + "/*/include")))') \
                    install --no-build-isolation 'transformer-engine[pytorch]'
            ;;
    esac
}

declare -A without=(
    [te]="Transformer Engine, whose build needs g++ and the network. To train without it, more slowly, pass --transformer-impl local"
    [fla]="flash-linear-attention. To train Qwen3.5 without it, far more slowly, set OPDV_FLA=0"
    [nvcc]="nvcc, or it cannot build the loss's kernels: see \`opdv doctor\`. To train without them, set OPDV_KERNELS=0"
)
for part; do
    has "$part" && continue
    echo "Installing $part; Transformer Engine can take a quarter of an hour to compile."
    if ! { add "$part" && has "$part"; }; then
        fail "could not install ${without[$part]}. Or run tools/setup_gpu.sh on a login node, or use a container (docs/clusters.md)."
    fi
done
