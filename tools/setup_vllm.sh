#!/usr/bin/env bash
# Makes .venv-vllm-cuda/ with vLLM's own CUDA build, where `opdv serve` finds it. vLLM pins its own torch.
# Usage: tools/setup_vllm.sh [FOLDER]. PYTHON chooses the interpreter and VLLM_RELEASE the version.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
folder=${1:-$root/.venv-vllm-cuda}

python=${PYTHON:-$root/.venv/bin/python}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3
if [[ -e $folder && ! -f $folder/pyvenv.cfg ]]; then
    echo "error: $folder exists and is no Python environment; name a new folder" >&2
    exit 2
fi
"$python" -m venv --clear "$folder"
"$folder/bin/python" -m pip install --quiet --disable-pip-version-check uv
"$folder/bin/uv" pip install --quiet --python "$folder/bin/python" "vllm==${VLLM_RELEASE:-0.35.0}" num2words
