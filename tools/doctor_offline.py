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
    """Unpack the wheels in `folder`, run the doctor with `flags` on them, and return its exit status."""
    wheels = sorted(Path(folder).glob("*.whl"))
    if not any(wheel.name.startswith("megatron_core-") for wheel in wheels):
        print("error: first name the folder of wheels that tools/collect_wheels.sh filled.", file=sys.stderr)
        return 2

    with tempfile.TemporaryDirectory() as site_packages:
        for wheel in wheels:
            if is_needed(wheel):
                with ZipFile(wheel) as archive:
                    archive.extractall(site_packages)

        checkout = Path(__file__).resolve().parents[1]
        search_path = [str(checkout), site_packages]
        if os.environ.get("PYTHONPATH"):
            search_path.append(os.environ["PYTHONPATH"])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "megatron_opdv.cli.doctor", *flags]
        return subprocess.run(command, env=environment).returncode


def is_needed(wheel: Path) -> bool:
    """Return whether to unpack `wheel`: Megatron-Core's always, and another only if the node lacks it."""
    package = wheel.name.partition("-")[0]
    installed = list(distributions(name=package))
    return package == "megatron_core" or not installed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
