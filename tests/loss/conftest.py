from contextlib import nullcontext

import pytest

from tests.loss import emulated


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """The path of the kernels' library, built for the CPU."""
    return emulated.build(tmp_path_factory.mktemp("emulated") / "kernels.so", "-O1")


@pytest.fixture(params=["pytorch", "kernels"])
def either_path(request, emulated_library):
    """Run a test twice: on the PyTorch operations, and on the emulated kernels."""
    with emulated.as_on_a_gpu(emulated_library) if request.param == "kernels" else nullcontext():
        yield
