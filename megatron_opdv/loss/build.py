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
    """The library could not be built. The message says why."""


def find_nvcc() -> str | None:
    """Return nvcc's path, from CUDA_HOME, PATH, /usr/local/cuda or NVIDIA's wheel, in that order."""
    candidates = []
    cuda_home = os.environ.get("CUDA_HOME")
    if cuda_home:
        candidates.append(f"{cuda_home}/bin/nvcc")
    candidates += ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for folder in sys.path:
        candidates += [str(path) for path in Path(folder).glob("nvidia/cu*/bin/nvcc")]

    for candidate in candidates:
        nvcc = shutil.which(candidate)
        if nvcc:
            return nvcc
    return None


def library_name() -> str:
    """Return the library's file name. It holds a hash of the sources, so a stale library is never loaded."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted(SOURCES.glob("*.cu*")):
        digest.update(source.read_bytes())
    return f"libopdv_{digest.hexdigest()[:16]}.so"


def compile_library(nvcc: str, output: Path) -> str:
    """Compile the kernels into the file `output`. It appears atomically, as several ranks may do this.

    Returns:
        The compiler's report, with each kernel's use of registers and memory.

    Raises:
        BuildError: If nvcc fails, or `output` cannot be written.
    """
    flags = _compiler_flags(nvcc)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            unfinished = Path(folder, "library.so")
            report = _run_nvcc(nvcc, *flags, str(SOURCES / "library.cu"), "-o", str(unfinished))
            unfinished.replace(output)
    except OSError as error:
        raise BuildError(f"cannot write {output}: {error}") from error
    return report


def find_library() -> Path:
    """Return the library that was built at installation, or else build one and keep it in the user's cache.

    Raises:
        BuildError: If there is none and it cannot be built.
    """
    installed = SOURCES.parent / library_name()
    if installed.exists():
        return installed

    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError("nvcc was not found; put it on PATH or set CUDA_HOME")
    toolchain = os.uname().machine + _run_nvcc(nvcc, "--version")
    toolchain_hash = hashlib.sha256(toolchain.encode()).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cached = cache / "megatron-opdv" / "kernels" / toolchain_hash / library_name()
    if not cached.exists():
        compile_library(nvcc, cached)
    return cached


def _compiler_flags(nvcc: str) -> list[str]:
    """The flags for a shared library, with code for each of ARCHITECTURES that this nvcc supports."""
    flags = ["-O3", "-std=c++17", "-shared", "--threads=0", "--resource-usage"]
    # The CUDA runtime is linked in and hidden, so it cannot clash with the one that torch brings.
    flags += ["-cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"]
    # NVIDIA's wheels keep the runtime in lib, and nvcc looks only in lib64.
    flags.append(f"-L{Path(nvcc).parents[1] / 'lib'}")

    supported = _run_nvcc(nvcc, "--list-gpu-code").split()
    for architecture in ARCHITECTURES:
        if f"sm_{architecture}" in supported:
            flags.append(f"-gencode=arch=compute_{architecture},code=sm_{architecture}")
    oldest = ARCHITECTURES[0]
    flags.append(f"-gencode=arch=compute_{oldest},code=compute_{oldest}")
    return flags


def _run_nvcc(nvcc: str, *arguments: str) -> str:
    """Run nvcc and return all that it printed. Raise BuildError if it fails."""
    try:
        process = subprocess.run(
            [nvcc, *arguments], capture_output=True, text=True, errors="replace", timeout=600
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{nvcc} failed: {error}") from error
    printed = process.stdout + process.stderr
    if process.returncode:
        raise BuildError(f"{nvcc} failed: {printed.strip()[-600:]}")
    return printed
