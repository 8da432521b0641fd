import json
import re
import sys

from megatron_opdv.bench.methods import RECIPE
from tests.training.processes import ROOT, run


def test_the_method_table_uses_the_quickstarts_recipe():
    def pairs(text):
        return {pair for pair in re.findall(r"--[a-z-]+ \w[\w./-]*", text) if "-interval" not in pair}

    quickstart = pairs((ROOT / "examples/quickstart.sh").read_text())
    assert quickstart - pairs(RECIPE) == {"--nproc-per-node 1"}
    assert pairs(RECIPE) <= quickstart


def test_the_quickstarts_result_tells_format_from_sight(tmp_path):
    (tmp_path / "validation").mkdir()
    for step, texts in {0: ["7", "1", "7 or 1", "The digit is"], 16: ["7", "7", "7", "1"]}.items():
        rows = (json.dumps({"answer": "7", "text": text, "correct": text == "7"}) for text in texts)
        (tmp_path / f"validation/step_{step:06d}.jsonl").write_text("\n".join(rows))
    run([sys.executable, "examples/quickstart_result.py", tmp_path])
    result = json.loads((tmp_path / "result.json").read_text())
    assert result == {"accuracy_before": 0.25, "accuracy_after": 0.75, "rows": 4, "gained_by_format": 1}
