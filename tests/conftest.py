import os
from functools import cache

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")

FAMILIES = ("smolvlm", "qwen3_vl", "qwen3_5")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, tied=False) is the folder of a small random Hugging Face model."""

    @cache
    def make(family, tied=False):
        from megatron_opdv.bench.random_models import write_random_model

        return write_random_model(tmp_path_factory.mktemp(family), family, tied=tied)

    return make


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param
