from datetime import timedelta

import pytest


@pytest.fixture(scope="module")
def dims():
    """The process groups of this process alone, for tests that build a model in it."""
    import torch.distributed as dist
    from megatron.core import parallel_state

    from megatron_opdv.config.layout import Layout
    from megatron_opdv.distributed.world import World

    yield World(Layout(), timedelta(minutes=5)).dims
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
