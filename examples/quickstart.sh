#!/usr/bin/env bash
# Post-trains SmolVLM-256M with OPD-V on the demo task, and exports it. Needs no GPU.
# SEED picks another run and OUT another folder; arguments go to the trainer. Run it again to resume.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
out=${OUT:-runs/quickstart}
previous=
for argument in "$@"; do
    if [[ $previous == --save || $argument == --save=* ]]; then
        out=${argument#--save=}
    fi
    previous=$argument
done

echo "Expect a few minutes on two recent cores, after the downloads. Each phase shows its time left."
bash tools/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

opdv data demo "$out/data"
head -n 50 "$out/data/test.jsonl" >"$out/data/held_out.jsonl"
exec opdv tune "$out/data" --output "$out" --recipe examples/quickstart.yaml \
    --valid-data-path "$out/data/held_out.jsonl" --seed "${SEED:-1234}" "$@"
