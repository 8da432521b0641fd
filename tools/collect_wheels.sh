#!/usr/bin/env bash
# Downloads what `opdv doctor --gpu` needs on a node that has only torch, transformers, triton and nvcc.
# Usage: tools/collect_wheels.sh FOLDER. Carry the folder there, and run tools/doctor_offline.py FOLDER --gpu.
# NODE_PYTHON and NODE_TORCH give the node's versions, and NODE_MACHINE its processor.
set -euo pipefail
folder=${1:?usage: tools/collect_wheels.sh FOLDER}
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
: "${NODE_PYTHON:=3.12}" "${NODE_TORCH:=2.11}" "${NODE_MACHINE:=x86_64}"
if [[ ! $NODE_TORCH =~ ^2\.([0-9]+)(\.[0-9]+)?$ ]]; then
    echo "error: NODE_TORCH must be a version such as 2.11, not '$NODE_TORCH'" >&2
    exit 2
fi
torchvision=0.$((BASH_REMATCH[1] + 15))${BASH_REMATCH[2]:-.0} # each is built for one torch

pinned() { grep "^$1==" "$root/constraints.txt"; }
"${PYTHON:-python3}" -m pip download --quiet --disable-pip-version-check --dest "$folder" \
    --no-deps --only-binary=:all: --implementation cp --python-version "$NODE_PYTHON" \
    --platform="manylinux"{_2_28,_2_27,_2_26,_2_24,_2_17,2014}"_$NODE_MACHINE" \
    "$(pinned megatron-core)" "$(pinned fla-core)" "$(pinned pillow)" "$(pinned tensorboard)" \
    "$(pinned pillow-heif)" "$(pinned xxhash)" "torchvision==$torchvision" absl-py einops protobuf
echo "$folder holds $(du -sm "$folder" | cut -f1) MB of wheels."
