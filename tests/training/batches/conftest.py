from tests.rollout.conftest import fake_server  # noqa: F401
