"""Compiles the kernels into a library that needs no torch headers. setup.py runs this file on its own."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
# The first also goes in as PTX, which the driver compiles for any later GPU that is not listed.
ARCHITECTURES = (75, 80, 90, 100)


class BuildError(Exception):
    """There is no library; the message says why."""


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else []
    wheels = [str(path) for folder in sys.path for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    return next(filter(None, map(shutil.which, [*places, "nvcc", "/usr/local/cuda/bin/nvcc", *wheels])), None)


def library_name() -> str:
    """Depends on the sources, so a stale library is never loaded."""
    files = [Path(__file__), *sorted(SOURCES.glob("*.cu*"))]
    return f"libopdv_{hashlib.sha256(b''.join(f.read_bytes() for f in files)).hexdigest()[:16]}.so"


def _run(nvcc: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [nvcc, *arguments], capture_output=True, text=True, errors="replace", timeout=600
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{nvcc} failed: {error}") from error
    if done.returncode:
        raise BuildError(f"{nvcc} failed: {(done.stdout + done.stderr).strip()[-600:]}")
    return done.stdout + done.stderr


def compile_library(nvcc: str, output: Path) -> str:
    """Write `output` in one step, as several ranks may do so at once, and return the compiler's report."""
    known = _run(nvcc, "--list-gpu-code").split()
    flags = ["-O3", "-std=c++17", "-shared", "--threads=0", "--resource-usage"]
    # The CUDA runtime is linked in and hidden, so it cannot clash with the one that torch brings.
    flags += ["-cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"]
    flags += [f"-L{Path(nvcc).parents[1] / 'lib'}"]  # where NVIDIA's wheels keep it; nvcc looks in lib64
    flags += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in ARCHITECTURES if f"sm_{n}" in known]
    flags += [f"-gencode=arch=compute_{ARCHITECTURES[0]},code=compute_{ARCHITECTURES[0]}"]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            report = _run(nvcc, *flags, str(SOURCES / "library.cu"), "-o", f"{folder}/library.so")
            Path(folder, "library.so").replace(output)
    except OSError as error:
        raise BuildError(f"cannot write {output}: {error}") from error
    return report


def find_library() -> Path:
    """The library built at installation, or else one built now and cached."""
    installed = SOURCES.parent / library_name()
    if installed.exists():
        return installed
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError("nvcc was not found; put it on PATH or set CUDA_HOME")
    compiler = hashlib.sha256((os.uname().machine + _run(nvcc, "--version")).encode()).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cached = cache / "megatron-opdv" / "kernels" / compiler / library_name()
    if not cached.exists():
        compile_library(nvcc, cached)
    return cached
