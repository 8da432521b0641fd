"""Builds the package, with the CUDA kernels if nvcc is at hand. The metadata is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

# Run as a file: importing the package would need torch, which the build environment lacks.
kernels = runpy.run_path(str(Path(__file__).parent / "megatron_opdv" / "loss" / "build.py"))
nvcc = kernels["find_nvcc"]()


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "megatron_opdv", "loss")
        for stale in folder.glob("libopdv_*.so"):
            stale.unlink()
        # In a checkout the sources may change, so there the kernels are built on first use.
        if nvcc and not self.editable_mode:
            try:
                kernels["compile_library"](nvcc, folder / kernels["library_name"]())
            except kernels["BuildError"] as error:
                self.warn(f"the CUDA kernels are left to be built on first use: {error}")


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return nvcc is not None


setup(cmdclass={"build_py": BuildWithKernels}, distclass=MaybeBinary)
