#!/usr/bin/env bash
# Installs the package, and post-trains SmolVLM-256M on your own images with `opdv tune`. Needs no GPU.
# Usage: bash examples/own_data.sh SOURCE [flags of opdv tune]
# SOURCE is a folder with train.jsonl and test.jsonl, or whatever `opdv data make` takes.
# SEED picks another run and OUT another folder. Run it again to resume.
set -euo pipefail
if [[ $# -eq 0 || $1 == -* ]]; then
    echo "error: usage: bash examples/own_data.sh SOURCE [flags]" >&2
    exit 2
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$root/tools/setup.sh"
export PATH="$root/.venv/bin:$PATH"

exec opdv tune "$1" --output "${OUT:-runs/own_data}" --seed "${SEED:-1234}" "${@:2}"
