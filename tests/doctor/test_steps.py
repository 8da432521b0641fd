"""The doctor's comparisons of real training steps with transformers."""

import json
import sys

from tests.processes import Forked, run

RIGHT_THEN_WRONG_IN_BF16 = """
from megatron_opdv.doctor import steps
right, _ = steps._check_bf16("smolvlm")
steps.PlainTrainer.alpha = 0.9
wrong, _ = steps._check_bf16("smolvlm")
print("verdicts", right, wrong)
"""

# The reference is right for the first family, a little off for the second, and not a number for the third.
THREE_FAMILIES_IN_FLOAT32 = """
import itertools, json, pathlib, sys
from megatron_opdv.doctor import steps

ALPHAS = {"smolvlm": 0.5, "qwen3_vl": 0.501, "qwen3_5": float("nan")}

class Reference(steps.PlainTrainer):
    def __init__(self, model, *arguments, **options):
        super().__init__(model, *arguments, **options)
        model_type = json.loads((model / "config.json").read_text())["model_type"]
        self.alpha = ALPHAS.get(model_type, 0.5)

steps.PlainTrainer = Reference
steps.FAMILIES = tuple(ALPHAS)
findings = list(itertools.islice(steps.in_float32(), 3))
pathlib.Path(sys.argv[1]).write_text(json.dumps(findings))
"""


def run_script(folder, script, *arguments):
    """Run the text `script` as torchrun's only rank, and return what it printed."""
    (folder / "check.py").write_text(script)
    return Forked(*arguments, ranks=1, script=folder / "check.py").ends()


def test_a_right_bf16_step_passes_and_a_wrong_one_fails(tmp_path):
    assert "verdicts ok FAILED" in run_script(tmp_path, RIGHT_THEN_WRONG_IN_BF16)


def test_each_family_is_judged_by_its_own_float32_steps(tmp_path):
    run_script(tmp_path, THREE_FAMILIES_IN_FLOAT32, tmp_path / "findings.json")
    findings = json.loads((tmp_path / "findings.json").read_text())
    verdicts = [(check.split()[0], verdict) for check, verdict, _ in findings]
    assert verdicts == [("smolvlm", "ok"), ("qwen3_vl", "FAILED"), ("qwen3_5", "FAILED")], findings

    _, a_little_off, not_a_number = [detail for _, _, detail in findings]
    assert "relative error above 0.0001" in a_little_off and "nan" not in a_little_off
    assert "relative error above 0.0001: loss/1 nan" in not_a_number


def test_no_reference_model_uses_flash_linear_attention(tmp_path):
    script = """
import sys
from megatron_opdv.doctor.__main__ import hide_fla_from_transformers
hide_fla_from_transformers()
print([name for name in sys.modules if name.endswith(("modeling_qwen3_5", "modeling_qwen3_5_moe", "fla"))])
"""
    loaded = run([sys.executable, "-c", script]).stdout
    assert "modeling_qwen3_5_moe" in loaded and "'fla'" not in loaded
