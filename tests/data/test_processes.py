"""The data commands that need a process of their own."""

import subprocess
import sys


def test_checking_imports_no_torch_and_survives_an_ascii_terminal(data):
    code = "import sys; from megatron_opdv.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "data", "check", data({"备注": 1})]
    result = subprocess.run(command, capture_output=True, text=True, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "\\u5907\\u6ce8" in result.stdout
