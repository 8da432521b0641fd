"""Compares a run's first and last validation, and writes result.json."""

import json
import sys
from pathlib import Path

run = Path(sys.argv[1])
files = sorted(run.glob("validation/step_*.jsonl"))
before, after = (
    [json.loads(line) for line in file.read_text().splitlines()] for file in (files[0], files[-1])
)
pairs = list(zip(before, after, strict=True))
result = {
    "accuracy_before": sum(row["correct"] for row in before) / len(pairs),
    "accuracy_after": sum(row["correct"] for row in after) / len(pairs),
    "rows": len(pairs),
    # Rows that became right where the first response already held the answer, or held no digit at all.
    "gained_by_format": sum(
        new["correct"]
        and not old["correct"]
        and (old["answer"] in old["text"] or not any(map(str.isdigit, old["text"])))
        for old, new in pairs
    ),
}
(run / "result.json").write_text(json.dumps(result, indent=1) + "\n")
print(
    f"Held-out accuracy on the full image: {result['accuracy_before']:.0%} before, "
    f"{result['accuracy_after']:.0%} after, on {len(pairs)} rows; "
    f"{result['gained_by_format']} gained by answer format alone.\n"
    f"The model is in {run / 'hf'}, and the report in {run / 'report.html'}."
)
