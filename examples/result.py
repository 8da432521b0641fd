"""Compares a run's first and last validation, and writes result.json."""

import json
import re
import sys
from pathlib import Path

from megatron_opdv.evaluation.intervals import paired
from megatron_opdv.run.reader import accuracy, first_and_last_validation

run = Path(sys.argv[1])
before, after = first_and_last_validation(run)
pairs = [(before[row], after[row]) for row in after]
if not pairs:
    sys.exit(f"error: no held-out row of {run} was answered both before and after training.")


def only_format(old):
    """Whether the first response already held the answer, or a number was asked for and it gave none."""
    if re.search(rf"(?<![\w.]){re.escape(old['answer'])}(?!\w|\.\d)", old["text"], re.IGNORECASE):
        return True
    return bool(re.search(r"\d", old["answer"])) and not re.search(r"\d", old["text"])


gain = paired([old["correct"] for old, _ in pairs], [new["correct"] for _, new in pairs])
result = {
    "accuracy_before": accuracy([*before.values()]),
    "accuracy_after": accuracy([*after.values()]),
    "rows": len(pairs),
    "gained_by_format": sum(new["correct"] and not old["correct"] and only_format(old) for old, new in pairs),
    "gain_interval": [gain.low, gain.high],
}
(run / "result.json").write_text(json.dumps(result, indent=1) + "\n")
print(
    f"Held-out accuracy on the full image: {result['accuracy_before']:.0%} before, "
    f"{result['accuracy_after']:.0%} after, on {len(pairs)} rows: {100 * gain.difference:+.0f} points "
    f"(95% interval {100 * gain.low:+.0f} to {100 * gain.high:+.0f}). {gain.gained} rows became right, "
    f"{result['gained_by_format']} of them by answer format alone, and {gain.lost} became wrong.\n"
    f"The model is in {run / 'hf'}, and the report in {run / 'report.html'}."
)
