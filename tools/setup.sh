#!/usr/bin/env bash
# Makes .venv/ with the package and the opdv command in it. Does nothing if it is up to date.
# PYTHON=/path/to/python chooses the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

wanted=$({ pwd -P; cat pyproject.toml setup.py constraints.txt tools/setup.sh; } | cksum)
if [[ -x .venv/bin/python && $(cat .venv/opdv-stamp 2>/dev/null) == "$wanted" ]]; then
    exit 0
fi

fits() { "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1; }

find_python() {
    local candidate
    for candidate in python3 python python3.12 python3.13 python3.14 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python \
        "$HOME"/.local/share/uv/python/cpython-3.1[2-9]*/bin/python3; do
        if fits "$candidate"; then
            echo "$candidate"
            return
        fi
    done
}

python=${PYTHON:-$(find_python)}
if ! fits "$python"; then
    cat >&2 <<'MESSAGE'
error: Megatron-Core needs Python 3.12 or later, with its venv module, and none was found.
Get one with `uv python install 3.12`, `pyenv install 3.12`, `conda create -n opdv python=3.12` or
`apt install python3.12-venv`, then run this again. PYTHON=/path/to/python names one that is not on PATH.
MESSAGE
    exit 2
fi

# With .venv active, its torch would pass for a vendor's, and the environment would come to include itself.
python=$("$python" -c 'import os, sys
print(sys._base_executable if os.path.realpath(sys.prefix) == os.path.realpath(".venv") else sys.executable)')

echo "Setting up .venv with $("$python" --version). The first time, this downloads about 3 GB."
if "$python" -c 'import importlib.util as u, sys; sys.exit(u.find_spec("torch") is None)'; then
    # A vendor's torch comes with extensions built against it, so use it in place and hold its version.
    "$python" -m venv .venv
    "$python" - >"$(echo .venv/lib/python3*/site-packages)/host.pth" <<'PYTHON'
import site
print("import site;", "; ".join(f"site.addsitedir({path!r})" for path in site.getsitepackages()))
PYTHON
    "$python" - >.venv/host-constraints.txt <<'PYTHON'
from importlib.metadata import distributions
held = {"torch", "torchvision", "triton", "numpy", "transformer-engine", "apex", "flash-attn"}
for package in distributions():
    if package.name.lower().replace("_", "-") in held:
        print(f"{package.name}=={package.version}")
PYTHON
    .venv/bin/python -m pip install --quiet --constraint .venv/host-constraints.txt --editable '.[dev]'
else
    "$python" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
    .venv/bin/uv pip install --quiet --python .venv/bin/python --constraint constraints.txt --editable '.[dev]'
    # Without cached bytecode each process takes three times as long to import these.
    env -u PYTHONDONTWRITEBYTECODE .venv/bin/python -W ignore -c '
from megatron_opdv.quiet import quiet_megatron; quiet_megatron()
import megatron.training.arguments, megatron.core.optimizer, torch._dynamo, torch.utils.tensorboard, pytest
from transformers import AutoProcessor, Idefics3ForConditionalGeneration, Idefics3Processor
from transformers import Qwen3_5ForConditionalGeneration, Qwen3VLForConditionalGeneration, Qwen3VLProcessor'
fi
echo "$wanted" >.venv/opdv-stamp
