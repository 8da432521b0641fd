"""`python tools/doctor_offline.py WHEELS --gpu`: `opdv doctor` from a bare checkout, with no network or pip.

WHEELS is the folder that collect_wheels.sh filled. Nothing is installed, and the node's own packages are used
where it has them.
"""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from zipfile import ZipFile


def main(folder: str = "", *flags: str) -> int:
    wheels = sorted(Path(folder).glob("*.whl"))
    if not any(wheel.name.startswith("megatron_core-") for wheel in wheels):
        print("error: first name the folder of wheels that tools/collect_wheels.sh filled.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:
            name = wheel.name.partition("-")[0]
            if name == "megatron_core" or not any(True for _ in distributions(name=name)):
                with ZipFile(wheel) as archive:
                    archive.extractall(site)
        path = [str(Path(__file__).resolve().parents[1]), site, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1"}
        return subprocess.run(
            [sys.executable, "-m", "megatron_opdv.cli.doctor", *flags], env=environment
        ).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
